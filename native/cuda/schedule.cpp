#include "cuda/schedule.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace rnnx::cuda {

Tiling::Tiling(const Model& model, const DeviceLayer& layer, size_t batch_rows) {
  const bool untiled = batch_rows <= std::min(layer.clusters, kMostUntiledRows);
  rows = model.half ? kHalfRows : untiled ? 1 : kSingleRows;
  tiles = divide_up(batch_rows, rows);
  clusters = std::min(tiles, layer.clusters);
}

size_t Scheduler::table_bytes(size_t rows) const {
  constexpr size_t kAlignment = 256;  // The input follows the table.
  size_t bytes = rows * sizeof(Row);
  for (const DeviceLayer& layer : model_.layers) {
    if (layer.layout) bytes += Tiling(model_, layer, rows).tiles * sizeof(int);
  }
  return divide_up(bytes, kAlignment) * kAlignment;
}

std::span<const Row> Scheduler::write(const Batch& batch, std::byte* table) {
  const std::span rows(reinterpret_cast<Row*>(table), batch.rows);
  sort(batch, rows);
  int* next_tile = reinterpret_cast<int*>(table + rows.size_bytes());
  for (const DeviceLayer& layer : model_.layers) {
    if (!layer.layout) continue;
    const Tiling tiling(model_, layer, batch.rows);
    deal(rows, tiling, next_tile);
    next_tile += tiling.tiles;
  }
  return rows;
}

// This is a counting sort.
void Scheduler::sort(const Batch& batch, std::span<Row> rows) {
  size_t longest = 0;
  for (size_t r = 0; r < batch.rows; ++r) longest = std::max(longest, batch.length(r));
  by_steps_.assign(longest + 1, 0);
  for (size_t r = 0; r < batch.rows; ++r) ++by_steps_[batch.length(r)];
  std::exclusive_scan(by_steps_.rbegin(), by_steps_.rend(), by_steps_.rbegin(), 0);
  for (size_t r = 0; r < batch.rows; ++r) {
    rows[size_t(by_steps_[batch.length(r)]++)] = {int(r), int(batch.start(r)),
                                                  int(batch.length(r))};
  }
}

// Plays the launch through step by step, and gives each tile to the first cluster that is free.
// A tile takes one step more than its longest row has, to set the first state. The running tiles
// that end at the same step form a list, which is linked through `next_tile`.
void Scheduler::deal(std::span<const Row> rows, const Tiling& tiling, int* next_tile) {
  by_steps_.assign(size_t(rows[0].length) + 2, -1);
  const auto ending_at = [&](size_t step) -> int& { return by_steps_[step % by_steps_.size()]; };
  size_t started = 0;
  const auto start = [&](size_t now) {
    int& list = ending_at(now + size_t(rows[started * tiling.rows].length) + 1);
    next_tile[started] = std::exchange(list, int(started));
    return int(started++);
  };
  while (started < tiling.clusters) start(0);
  for (size_t now = 0, ended = 0; ended < tiling.tiles; ++now) {
    for (int tile = std::exchange(ending_at(now), -1); tile >= 0; ++ended) {
      tile = std::exchange(next_tile[tile], started < tiling.tiles ? start(now) : -1);
    }
  }
}

}  // namespace rnnx::cuda
