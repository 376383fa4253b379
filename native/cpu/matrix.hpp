// A weight matrix, laid out for the kernels. It never changes after construction.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bundle/network.hpp"
#include "cpu/buffer.hpp"
#include "cpu/kernels.hpp"

namespace rnnx::cpu {

// How a matrix computes in integers.
struct Rounding {
  Quantization quantization;
  float largest_input;  // The magnitude that the inputs are expected to stay within.
};

class Matrix {
 public:
  // The columns are split into parts that can be multiplied separately, and `ends` lists where each
  // part but the last ends. A quantized matrix has one part, and sums all terms in one call.
  Matrix(const Affine& affine, const Kernels& kernels, std::optional<Rounding> rounding = {},
         std::vector<size_t> ends = {});

  size_t depth() const { return depth_; }

  // Returns the distance, in floats, between the rows of a product.
  size_t stride() const { return stride_; }

  // Returns how many floats of Product::room this many rows need.
  size_t room(size_t rows) const { return scale_.data() ? rows * (words_ + kExtraWords) : 0; }

  void multiply(const float* const* rows, size_t count, float* out, float* room = nullptr) const {
    multiply({rows, count, out, stride_, 0, depth_, depth_, false, nullptr, nullptr, room});
  }

  void multiply(const Product& product) const {
    matmul_(panels(0, parts_.back()), product);
    if (fp32_) redo_coarse_rows(product);
  }

  void multiply(size_t part, const Product& product) const {
    matmul_(panels(parts_[part], parts_[part + 1]), product);
    if (fp32_) redo_coarse_rows(product);
  }

 private:
  void equalize(const Affine& affine, const Kernels& kernels, Rounding rounding);
  std::vector<float> quantize(const Affine& affine, const Integers& integers, bool int16);
  void redo_coarse_rows(const Product& product) const;

  Panels panels(size_t begin, size_t end) const {
    return {weight_.data(), bias_.data(),  &starts_[begin], end - begin,
            words_,         scale_.data(), offset_.data(),  input_scale_.data()};
  }

  void (*matmul_)(const Panels&, const Product&);
  size_t depth_, words_, stride_;
  Buffer weight_, bias_, scale_, offset_, input_scale_;
  // A row whose scale passes `coarsest_` is multiplied by `fp32_`, which is null if none can.
  float coarsest_ = 0;
  std::unique_ptr<const Matrix> fp32_;
  std::vector<size_t> starts_{0};  // Each panel's first vector.
  std::vector<size_t> parts_{0};   // Each part's first panel.
};

}  // namespace rnnx::cpu
