// One caller's stream and buffers. It schedules a batch's rows and copies values to and from the
// GPU.
#pragma once

#include "cuda/launches.hpp"

namespace rnnx::cuda {

class Session {
 public:
  explicit Session(const Model& model);
  ~Session();

  void run(const Batch& batch);
  void enqueue(const Batch& batch, void* stream);
  void wait();

 private:
  Work send(const Batch& batch, std::span<const std::byte> values, Handle stream);

  const Model& model_;
  const Device& device_;
  Owned stream_, done_;
  Scheduler scheduler_;
  std::optional<Launches> launches_;
  // The schedule and the input go to the GPU in one copy, and all outputs come back in one.
  Buffer<std::byte, true> sent_;
  Buffer<std::byte> inputs_;
  Buffer<float> outputs_;
  Buffer<float, true> received_;
  Buffer<int, true> faults_;
  size_t pending_rows_ = 0;
};

}  // namespace rnnx::cuda
