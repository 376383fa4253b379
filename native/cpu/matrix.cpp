#include "cpu/matrix.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bundle/error.hpp"

namespace rnnx::cpu {

namespace {

double norm(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

}  // namespace

Matrix::Matrix(const Affine& affine, const Kernels& kernels, std::optional<Rounding> rounding,
               std::vector<size_t> ends)
    : matmul_(kernels.matmul),
      depth_(affine.inputs),
      words_(depth_),
      stride_(round_up(affine.outputs)) {
  bias_.assign(affine.bias, affine.outputs);
  ends.push_back(affine.outputs);
  for (const size_t end : ends) {
    // Panels have nearly equal widths, since a narrow last one would leave the multipliers idle.
    // The wider ones come first, so that neighbours can be processed in pairs.
    const size_t first = starts_.back();
    const size_t vectors = round_up(end, kernels.lanes) / kernels.lanes - first;
    const size_t panels = round_up(vectors, kernels.panel_vectors) / kernels.panel_vectors;
    for (size_t p = 0; p < panels; ++p) {
      starts_.push_back(starts_.back() + vectors / panels + (p < vectors % panels));
    }
    parts_.push_back(starts_.size() - 1);
  }

  std::vector<float> words;
  if (rounding) {
    const bool int16 = rounding->quantization == Quantization::int16;
    const Integers& integers = int16 ? kernels.int16 : kernels.int8;
    matmul_ = integers.matmul;
    words_ = round_up(depth_, integers.per_word) / integers.per_word;
    std::fill_n(input_scale_.reserve(round_up(depth_)), depth_, 1.0f);
    if (rounding->quantization != Quantization::plain) equalize(affine, kernels, *rounding);
    words = quantize(affine, integers, int16);
  }
  const float* source = rounding ? words.data() : affine.weight;
  float* packed = weight_.reserve(stride_ * words_);
  for (size_t p = 0; p < parts_.back(); ++p) {
    const size_t first = starts_[p] * kernels.lanes, width = starts_[p + 1] * kernels.lanes - first;
    for (size_t j = 0; j < width && first + j < affine.outputs; ++j) {
      for (size_t k = 0; k < words_; ++k) {
        std::memcpy(&packed[first * words_ + k * width + j], &source[(first + j) * words_ + k], 4);
      }
    }
  }
}

// Moves the root mean square of each input's weights into the input itself. An input is then
// measured by what it adds to a gate, whatever its unit, and one with no weights counts as zero.
//
// The weights cannot show large inputs that cancel each other or the bias, as with an offset. Gates
// go into a sigmoid or a tanh, so the absolute error is what matters, and a row is left to fp32 if
// rounding it would be too coarse for that.
void Matrix::equalize(const Affine& affine, const Kernels& kernels, Rounding rounding) {
  std::vector<double> squares(depth_);
  for (size_t j = 0; j < affine.outputs; ++j) {
    const float* row = affine.weight + j * depth_;
    for (size_t k = 0; k < depth_; ++k) squares[k] += double(row[k]) * double(row[k]);
  }
  const std::span scales(input_scale_.data(), depth_);
  for (size_t k = 0; k < depth_; ++k) {
    const auto scale = float(std::sqrt(squares[k] / double(affine.outputs)));
    scales[k] = std::isnormal(scale) ? scale : 0;
  }
  // Rounding to multiples of s moves a gate by about s * sqrt(depth / 12).
  const bool int16 = rounding.quantization == Quantization::int16;
  const float largest_gate_error = int16 ? 0.004f : 0.03f;
  coarsest_ = largest_gate_error / std::sqrt(float(depth_) / 12);
  const double widest =
      int16 ? norm(scales) / kInt16InputNorm : std::ranges::max(scales) / kInt8Largest;
  if (widest * rounding.largest_input > coarsest_)
    fp32_ = std::make_unique<Matrix>(affine, kernels);
}

void Matrix::redo_coarse_rows(const Product& product) const {
  for (size_t begin = 0, end; begin < product.count; begin = end + 1) {
    for (end = begin; end < product.count && product.room[room(end)] > coarsest_;) ++end;
    if (end == begin) continue;
    fp32_->multiply({product.rows + begin, end - begin, product.out + begin * product.stride,
                     product.stride, 0, depth_, depth_});
  }
}

// Divides the weights by their inputs' scales, rounds each output's to integers,
// and returns them packed into 32-bit words that are stored as floats.
std::vector<float> Matrix::quantize(const Affine& affine, const Integers& integers, bool int16) {
  if (depth_ > kDeepest) {
    fail(RNNX_INVALID_MODEL, int16 ? "fp16" : "int8", " takes layers of up to ", kDeepest,
         " inputs; use fp32");
  }
  std::vector<float> words(affine.outputs * words_);
  scale_.reserve(stride_);
  offset_.reserve(stride_);
  const size_t bytes = 4 / integers.per_word;
  std::vector<float> row(depth_);
  for (size_t j = 0; j < affine.outputs; ++j) {
    for (size_t k = 0; k < depth_; ++k) {
      const float scale = input_scale_.data()[k];
      row[k] = scale > 0 ? affine.weight[j * depth_ + k] / scale : 0;
    }
    float largest = 1e-30f;
    for (const float w : row) largest = std::max(largest, std::fabs(w));
    // This is the level of the largest weight.
    const float levels = int16 ? float(std::min(32767.0, kInt16WeightNorm * double(largest) /
                                                             std::max(norm(row), 1e-30)))
                               : kInt8Largest;
    scale_.data()[j] = largest / levels;
    int32_t offset = 0;
    for (size_t k = 0; k < depth_; ++k) {
      const auto level = int16_t(std::lrint(row[k] / largest * levels));
      std::memcpy(reinterpret_cast<char*>(&words[j * words_]) + k * bytes, &level, bytes);
      offset -= integers.zero * level;
    }
    std::memcpy(offset_.data() + j, &offset, sizeof offset);
  }
  return words;
}

}  // namespace rnnx::cpu
