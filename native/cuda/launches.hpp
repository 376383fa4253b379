// Queues the kernels of one batch, whose values are on the device, and owns their workspace.
#pragma once

#include "bundle/batch.hpp"
#include "cuda/blas.hpp"
#include "cuda/kernels/arguments.hpp"
#include "cuda/schedule.hpp"

namespace rnnx::cuda {

struct Work {
  Batch batch;                // Its values are on the device.
  std::span<const Row> rows;  // The sorted rows, on the host.
  const Row* device_rows;  // The same rows on the device, where the rest of the schedule follows.
  int* faults;             // Null if the values have been checked.
  Handle stream;
};

class Launches {
 public:
  explicit Launches(const Model& model);

  void queue(const Work& work);

 private:
  void reserve(const Batch& batch);
  void project(const Work& work, const DeviceLayer& layer);
  void recur(const Work& work, const DeviceLayer& layer, const LayerArguments& arguments,
             const int*& next_tile);
  void step_through(const Work& work, const DeviceLayer& layer, const LayerArguments& arguments);
  void finish(const Work& work);

  const Model& model_;
  std::optional<Blas> blas_;
  // A layer's input gates are made before it runs, so all the layers can share one set of states.
  Buffer<float> gates_, states_, products_, h_, c_, pooled_, alpha_;
};

}  // namespace rnnx::cuda
