// Sorts a batch by length, cuts it into blocks, and shares them among threads.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "cpu/block.hpp"
#include "src/engine.hpp"

namespace rnnx::cpu {

class Session : public rnnx::Session {
 public:
  Session(const PackedNetwork& network, size_t threads) : network_(network), threads_(threads) {}

  void run(const Batch& batch) override;

 private:
  // Runs blocks on one thread, or on two where there are too few blocks to go round.
  struct Team {
    explicit Team(const PackedNetwork& network) : runner(network) {}
    BlockRunner runner;
    Worker leader, partner;  // The caller leads the first team itself.
  };

  void plan(const Batch& batch, size_t teams);
  void prepare(const Batch& batch, size_t teams, bool paired);
  void work(const Batch& batch, size_t first, size_t end, bool paired);

  const PackedNetwork& network_;
  size_t threads_;
  std::vector<size_t> order_;
  std::vector<std::span<const size_t>> blocks_;
  std::atomic<size_t> next_block_;
  std::deque<Team> teams_;
};

struct Model : Engine {
  Model(const Network& from, const Kernels& kernels, bool int8, size_t most_threads)
      : Engine(from.signature), network(from, kernels, int8), threads(most_threads) {
    target = kernels.name;
  }

  std::unique_ptr<rnnx::Session> open_session() const override {
    return std::make_unique<Session>(network, threads);
  }

  const PackedNetwork network;
  const size_t threads;
};

}  // namespace rnnx::cpu
