// The matrix product in int8. Weights have a scale for each column, and a row gets its own scale
// here, so its result does not depend on the other rows.
#pragma once

#include "cpu/integers.hpp"
#include "cpu/matmul.hpp"

namespace rnnx::cpu {
namespace {

constexpr size_t kPerWord = 4 / sizeof(Level);

// Quantizes a row times `input_scale`, and returns the scale of the levels. The last vector
// overlaps the one before it, so nothing past the row is read.
inline float quantize(const float* row, const float* input_scale, size_t depth, Level* levels) {
  using Levels = Level __attribute__((vector_size(sizeof(Level) * kLanes)));
  // The sum rounds to a whole number, and leaves it in the low bits.
  constexpr float kRound = 12582912.0f + kZero;
  float short_row[kLanes];
  if (depth < kLanes) {
    for (size_t k = 0; k < kLanes; ++k) short_row[k] = k < depth ? row[k] : 0;
    row = short_row;
    depth = kLanes;
  }
  const auto scaled = [=](size_t k) { return load(row + k) * load(input_scale + k); };
  const auto magnitude = [=](size_t k) { return Ints(scaled(k)) & 0x7fffffff; };
  Ints most = magnitude(depth - kLanes);  // Non-negative floats order as their bits do.
  for (size_t k = 0; k + kLanes < depth; k += kLanes) {
    const Ints next = magnitude(k);
    most = next > most ? next : most;
  }
  int32_t bits = __builtin_bit_cast(int32_t, 1e-30f);
#pragma GCC unroll 1
  for (size_t lane = 0; lane < kLanes; ++lane) bits = most[lane] > bits ? most[lane] : bits;
  const float largest = __builtin_bit_cast(float, bits);
  const Vec inverse = splat(127 / largest);
  const auto convert = [&](size_t k) {
    const Ints rounded = Ints(multiply_add(scaled(k), inverse, splat(kRound)));
    const Levels narrow = __builtin_convertvector(rounded, Levels);
    __builtin_memcpy(levels + k, &narrow, sizeof narrow);
  };
  for (size_t k = 0; k + kLanes < depth; k += kLanes) convert(k);
  convert(depth - kLanes);
  return largest * (1.0f / 127);
}

// Product::room holds each row's scale, followed by its quantized words.
struct QuantizedTile {
  static constexpr size_t kRows = kIntegerTileRows, kRowsForTwoPanels = 0;

  static size_t pitch(const Panels& panels) { return panels.depth + kExtraWords; }

  template <size_t Rows, size_t Vectors>
  static void run(const Panels& panels, const Product& product, size_t first_row, size_t column) {
    Ints sums[Rows][Vectors];
    const float* row[Rows];
    RNNX_EACH (r, Rows) {
      row[r] = product.room + (first_row + r) * pitch(panels);
      RNNX_EACH (v, Vectors) {
        sums[r][v] = kZero ? Ints(load(panels.offset + column + v * kLanes)) : Ints{};
      }
    }
    const float* weight = panels.weight + column * panels.depth;
    for (size_t k = 1; k <= panels.depth; ++k, weight += Vectors * kLanes) {
      Ints w[Vectors];
      RNNX_EACH (v, Vectors) w[v] = load_once<Ints>(weight + v * kLanes);
      RNNX_EACH (r, Rows) {
        int32_t word;
        __builtin_memcpy(&word, row[r] + k, sizeof word);
        RNNX_EACH (v, Vectors) sums[r][v] = add_dots(sums[r][v], word + Ints{}, w[v]);
      }
    }
    const size_t stride = product.stride;
    float* out = product.out + first_row * stride + column;
    const float *scales = panels.scale + column, *biases = panels.bias + column;
    RNNX_EACH (v, Vectors) {
      const Vec scale = load(scales + v * kLanes), bias = load(biases + v * kLanes);
      RNNX_EACH (r, Rows) {
        const Vec sum = __builtin_convertvector(sums[r][v], Vec);
        store(out + r * stride + v * kLanes, multiply_add(sum, scale * row[r][0], bias));
      }
    }
  }
};

void quantized_matmul(const Panels& panels, const Product& product) {
  for (size_t r = 0; r < product.count; ++r) {
    float* room = product.room + r * QuantizedTile::pitch(panels);
    room[0] = quantize(product.rows[r], panels.input_scale, product.end,
                       reinterpret_cast<Level*>(room + 1));
  }
  for_tiles<QuantizedTile>(panels, product);
}

}  // namespace
}  // namespace rnnx::cpu
