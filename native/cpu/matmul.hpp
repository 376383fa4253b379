// The matrix product, for projections, recurrences and classifiers alike.
//
// Panels are the outer loop, so a panel is fetched once and then serves every row from the cache.
// Rows come as pointers, so embeddings and ragged steps need no gathering.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/vector.hpp"

namespace rnnx::cpu {
namespace {

// `Far` means that the weights do not fit L2, so each tile prefetches its share of the next panel.
template <bool Far>
struct FloatTile {
  static constexpr size_t kRows = kTileRows;
  // With this few rows, one panel has too few sums to hide a multiplier's latency.
  static constexpr size_t kRowsForTwoPanels = Far ? 0 : 2;

  // Multiplies by `Span` neighbouring panels of equal width.
  template <size_t Rows, size_t Vectors, size_t Span = 1>
  static void run(const Panels& panels, const Product& product, size_t first_row, size_t column) {
    constexpr size_t kWidth = Vectors * Span;
    const float* row[Rows];
    RNNX_EACH (r, Rows) row[r] = product.rows[first_row + r];
    const size_t stride = product.stride;
    float* out = product.out + first_row * stride + column;
    const size_t next_panel = Vectors * kLanes * panels.depth;
    const size_t share = Far ? (sizeof(Vec) * Vectors - 1) / product.count + 1 : 0,
                 pace = Rows * share;
    uintptr_t ahead = uintptr_t(panels.weight + column * panels.depth) +
                      sizeof(float) * (product.reverse ? -next_panel : next_panel) +
                      first_row * share * panels.depth;
    const float* addend = product.upper ? product.upper + column : nullptr;
    for (bool upper = product.split < product.end;; upper = false, addend = out) {
      Vec sums[Rows][kWidth];
      const float* from = (product.lower ? product.lower : panels.bias) + column;
      RNNX_EACH (v, kWidth) {
        const Vec start = upper ? Vec{} : load(from + v * kLanes);
        RNNX_EACH (r, Rows) sums[r][v] = start;
      }
      size_t k = upper ? product.split : product.first;
      const size_t end = upper ? product.end : product.split;
      const float* weight = panels.weight + column * panels.depth + k * Vectors * kLanes;
#pragma GCC unroll 2
      for (; k < end; ++k, weight += Vectors * kLanes) {
        if constexpr (Far) __builtin_prefetch(reinterpret_cast<void*>(ahead += pace), 0, 2);
        // The factor that takes fewer vectors stays in registers.
        if constexpr (Span == 1) {
          Vec w[Vectors];
          RNNX_EACH (v, Vectors) w[v] = load_once(weight + v * kLanes);
          RNNX_EACH (r, Rows) {
            const Vec x = splat(row[r][k]);
            RNNX_EACH (v, Vectors) sums[r][v] = multiply_add(x, w[v], sums[r][v]);
          }
        } else {
          Vec x[Rows];
          RNNX_EACH (r, Rows) x[r] = splat(row[r][k]);
          RNNX_EACH (v, kWidth) {
            const Vec w = load_once(weight + v / Vectors * next_panel + v % Vectors * kLanes);
            RNNX_EACH (r, Rows) sums[r][v] = multiply_add(x[r], w, sums[r][v]);
          }
        }
      }
      if (addend) {
        RNNX_EACH (r, Rows) {
          RNNX_EACH (v, kWidth) sums[r][v] += load(addend + r * stride + v * kLanes);
        }
      }
      RNNX_EACH (r, Rows) {
        RNNX_EACH (v, kWidth) store(out + r * stride + v * kLanes, sums[r][v]);
      }
      if (!upper || product.first == product.split) return;
    }
  }
};

template <typename Tile, size_t Rows, size_t Vectors>
inline void sized_tile(size_t rows, const Panels& panels, const Product& product, size_t first_row,
                       size_t column) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return sized_tile<Tile, Rows - 1, Vectors>(rows, panels, product, first_row, column);
  }
  Tile::template run<Rows, Vectors>(panels, product, first_row, column);
}

template <typename Tile, size_t Vectors = kTileVectors>
inline void panel(size_t vectors, const Panels& panels, const Product& product, size_t column) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return panel<Tile, Vectors - 1>(vectors, panels, product, column);
  }
  // A narrow panel leaves registers for more rows, up to the eight that there are pointers for.
  constexpr size_t kFit = Tile::kRows * kTileVectors / Vectors, kRows = kFit < 8 ? kFit : 8;
  for (size_t row = 0, left = product.count; left;) {
    // The last two tiles are even: 3 + 3 rows keep the multipliers busier than 5 + 1.
    const size_t rows = left <= kRows ? left : left < 2 * kRows ? (left + 1) / 2 : kRows;
    sized_tile<Tile, kRows, Vectors>(rows, panels, product, row, column);
    row += rows;
    left -= rows;
  }
}

template <typename Tile, size_t Vectors = kTileVectors>
inline void two_panels(size_t vectors, const Panels& panels, const Product& product,
                       size_t column) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return two_panels<Tile, Vectors - 1>(vectors, panels, product, column);
  }
  if (product.count == 1) return Tile::template run<1, Vectors, 2>(panels, product, 0, column);
  Tile::template run<Tile::kRowsForTwoPanels, Vectors, 2>(panels, product, 0, column);
}

template <typename Tile>
void for_tiles(const Panels& panels, const Product& product) {
  const auto width = [&](size_t p) { return panels.starts[p + 1] - panels.starts[p]; };
  for (size_t i = 0; product.count && i < panels.count; ++i) {
    const size_t p = product.reverse ? panels.count - 1 - i : i;
    if constexpr (Tile::kRowsForTwoPanels > 0) {
      const size_t first = p - product.reverse;
      if (product.count <= Tile::kRowsForTwoPanels && i + 1 < panels.count &&
          width(first) == width(first + 1)) {
        two_panels<Tile>(width(p), panels, product, panels.starts[first] * kLanes);
        ++i;
        continue;
      }
    }
    panel<Tile>(width(p), panels, product, panels.starts[p] * kLanes);
  }
}

void matmul(const Panels& panels, const Product& product) {
  constexpr size_t kNearBytes = 1536 << 10;
  // Fewer rows would have to prefetch more than a line for each term.
  constexpr size_t kLeastRows = kTileRows * kTileVectors * sizeof(Vec) / 64;
  if (panels.depth * product.stride * sizeof(float) > kNearBytes && product.count >= kLeastRows) {
    return for_tiles<FloatTile<true>>(panels, product);
  }
  for_tiles<FloatTile<false>>(panels, product);
}

}  // namespace
}  // namespace rnnx::cpu
