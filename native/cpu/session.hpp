// Sorts a batch by length, cuts it into blocks, and shares them among threads.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "bundle/batch.hpp"
#include "cpu/block.hpp"

namespace rnnx::cpu {

// A network that is ready to run on the CPU. Threads may share it.
struct Model {
  Model(const Network& from, const Kernels& kernels, std::string_view precision,
        size_t most_threads)
      : network(from, kernels, precision), threads(most_threads), target(kernels.name) {}

  // See Sequence for a state's layout.
  std::span<const float> initial_state() const { return network.initial_state; }
  size_t state_size() const { return network.initial_state.size(); }

  const PackedNetwork network;
  const size_t threads;
  const char* const target;
};

class Session {
 public:
  explicit Session(const Model& model) : Session(model, model.threads) {}
  // With one thread, a run stays on the caller's and takes no lock.
  Session(const Model& model, size_t threads) : network_(model.network), threads_(threads) {}

  // Reserves memory, so that a run on one thread of at most this many rows, and of at most this
  // many steps in all of them, does not allocate.
  void reserve(size_t rows, size_t tokens);

  void run(std::span<const Sequence> rows, Strides strides);
  void run(const Batch& batch);

 private:
  // A team runs blocks on one thread, or on two if there are too few blocks for all threads.
  struct Team {
    explicit Team(const PackedNetwork& network) : runner(network) {}
    BlockRunner runner;
    Worker leader, partner;  // The caller leads the first team itself.
  };

  void plan(size_t tokens, size_t teams);
  void prepare(size_t teams, bool paired);
  void work(Strides strides, size_t first, size_t end, bool paired);

  const PackedNetwork& network_;
  size_t threads_;
  std::vector<Sequence> sequences_;
  std::vector<const Sequence*> order_;
  std::vector<std::span<const Sequence* const>> blocks_;
  std::atomic<size_t> next_block_;
  std::deque<Team> teams_;
};

}  // namespace rnnx::cpu
