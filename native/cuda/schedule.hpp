// Orders a batch's rows, and deals their tiles to the clusters of each persistent layer.
#pragma once

#include <span>
#include <vector>

#include "bundle/batch.hpp"
#include "cuda/kernels/arguments.hpp"
#include "cuda/model.hpp"

namespace rnnx::cuda {

// How a persistent layer divides a batch. Cluster c starts with tile c.
struct Tiling {
  Tiling(const Model& model, const DeviceLayer& layer, size_t batch_rows);

  size_t rows;  // In one tile.
  size_t tiles, clusters;
};

// A batch's schedule is one table, which goes to the GPU with its input. It holds the rows, longest
// first, and then each persistent layer's `PersistentArguments::next_tile`.
//
// The GPU waits for this work, so it takes time in proportion to the rows and their steps.
class Scheduler {
 public:
  explicit Scheduler(const Model& model) : model_(model) {}

  size_t table_bytes(size_t rows) const;

  // Fills the table, and returns its rows.
  std::span<const Row> write(const Batch& batch, std::byte* table);

 private:
  void sort(const Batch& batch, std::span<Row> rows);
  void deal(std::span<const Row> rows, const Tiling& tiling, int* next_tile);

  const Model& model_;
  std::vector<int> by_steps_;  // Working memory, with an entry for each number of steps.
};

}  // namespace rnnx::cuda
