// The matrix product in integers. Weights have a scale for each column, and a row gets its own
// scale here, so its result does not depend on the other rows.
#pragma once

#include "cpu/integers.hpp"
#include "cpu/matmul.hpp"

namespace rnnx::cpu {
namespace {

// Calls use(k, x) for each vector of a row, multiplied by the inputs' scales.
inline void for_inputs(const float* row, const float* scale, size_t depth, auto use) {
  size_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) use(k, load(row + k) * load(scale + k));
  if (k < depth) use(k, load_first(row + k, depth - k) * load(scale + k));
}

// Each arithmetic takes a measure of a row, and scales the row so that this becomes kLevels.
struct InInt8 {
  using Words = Bytes;
  static constexpr float kLevels = kInt8Largest;

  static float measure(const float* row, const float* scale, size_t depth) {
    // Non-negative floats order as their bits do.
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    Ints most = Ints(splat(1e-30f));
    for_inputs(row, scale, depth,
               [&](size_t, Vec x) { most = larger(Ints(x) & 0x7fffffff, most); });
    return __builtin_bit_cast(float, fold<int32_t>(most, larger));
  }
};

struct InInt16 {
  using Words = Pairs;
  static constexpr float kLevels = kInt16InputNorm;

  static float measure(const float* row, const float* scale, size_t depth) {
    Vec squares = splat(1e-30f);  // This outweighs any squares that underflow.
    for_inputs(row, scale, depth, [&](size_t, Vec x) { squares = multiply_add(x, x, squares); });
    return __builtin_sqrtf(sum(squares));
  }
};

// Product::room holds each row's scale, followed by its quantized words.
template <typename Words>
struct QuantizedTile {
  static constexpr size_t kRows = kIntegerTileRows, kRowsForTwoPanels = 1;

  static size_t pitch(const Panels& panels) { return panels.depth + kExtraWords; }

  template <size_t Rows, size_t Vectors, size_t Span = 1>
  static void run(const Panels& panels, const Product& product, size_t first_row, size_t column) {
    constexpr size_t kWidth = Vectors * Span;
    Ints sums[Rows][kWidth];
    const float* row[Rows];
    RNNX_EACH (r, Rows) {
      row[r] = product.room + (first_row + r) * pitch(panels);
      RNNX_EACH (v, kWidth) {
        sums[r][v] = Words::kZero ? Ints(load(panels.offset + column + v * kLanes)) : Ints{};
      }
    }
    const float* weight = panels.weight + column * panels.depth;
    const size_t next_panel = Vectors * kLanes * panels.depth;
    for (size_t k = 1; k <= panels.depth; ++k, weight += Vectors * kLanes) {
      Ints w[kWidth];
      RNNX_EACH (v, kWidth)
        w[v] = load_once<Ints>(weight + v / Vectors * next_panel + v % Vectors * kLanes);
      RNNX_EACH (r, Rows) {
        int32_t word;
        __builtin_memcpy(&word, row[r] + k, sizeof word);
        RNNX_EACH (v, kWidth) sums[r][v] = Words::add_dots(sums[r][v], word + Ints{}, w[v]);
      }
    }
    const size_t stride = product.stride;
    float* out = product.out + first_row * stride + column;
    const float *scales = panels.scale + column, *biases = panels.bias + column;
    RNNX_EACH (v, kWidth) {
      const Vec scale = load(scales + v * kLanes), bias = load(biases + v * kLanes);
      RNNX_EACH (r, Rows) {
        const Vec sum = __builtin_convertvector(sums[r][v], Vec);
        store(out + r * stride + v * kLanes, multiply_add(sum, scale * row[r][0], bias));
      }
    }
  }
};

// All rows are measured before any is rounded, so that their long dependency chains overlap.
template <typename Arithmetic>
void quantized_matmul(const Panels& panels, const Product& product) {
  using Words = typename Arithmetic::Words;
  using Level = typename Words::Level;
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  typedef Level Levels __attribute__((vector_size(sizeof(Level) * kLanes)));
  // The sum rounds to a whole number, and leaves it in the low bits.
  constexpr float kRound = 12582912.0f + Words::kZero;
  const size_t pitch = QuantizedTile<Words>::pitch(panels), depth = product.end;
  for (size_t r = 0; r < product.count; ++r) {
    product.room[r * pitch] = Arithmetic::measure(product.rows[r], panels.input_scale, depth);
  }
  for (size_t r = 0; r < product.count; ++r) {
    float* room = product.room + r * pitch;
    const Vec inverse = splat(Arithmetic::kLevels / room[0]);
    room[0] *= 1 / Arithmetic::kLevels;
    for_inputs(product.rows[r], panels.input_scale, depth, [&](size_t k, Vec x) {
      const Ints rounded = Ints(multiply_add(x, inverse, splat(kRound)));
      // GCC would go from 32 bits straight to 8 one lane at a time.
      const Levels narrow =
          __builtin_convertvector(__builtin_convertvector(rounded, Shorts), Levels);
      __builtin_memcpy(reinterpret_cast<Level*>(room + 1) + k, &narrow, sizeof narrow);
    });
  }
  for_tiles<QuantizedTile<Words>>(panels, product);
}

template <typename Arithmetic, typename Words = typename Arithmetic::Words>
constexpr Integers kIntegers = {4 / sizeof(typename Words::Level), Words::kZero,
                                quantized_matmul<Arithmetic>};

}  // namespace
}  // namespace rnnx::cpu
