// Runs a block of rows through every layer and the head, in its own working memory.
//
// The rows are sorted longest first, so those still live at step t are a prefix and padding does
// not exist. The backward direction starts each row at its own end, which keeps that true. A
// layer's states are stored a token at a time, row after row, as the head reads them. If
// the last layer's states are the output, it writes them there itself.
#pragma once

#include <array>
#include <span>

#include "cpu/recurrence.hpp"
#include "cpu/worker.hpp"

namespace rnnx::cpu {

class BlockRunner {
 public:
  explicit BlockRunner(const PackedNetwork& network) : network_(network) {}

  // Reserves memory for any block within these sizes, so that `run` does not allocate.
  void reserve(size_t rows, size_t tokens, size_t longest, bool paired);

  // `rows` holds at most kBlockRows sequences, longest row first. If there is a
  // `partner`, it runs the backward direction, or half of each step.
  void run(std::span<const Sequence* const> rows, Strides strides, Worker* partner);

 private:
  // Input gates are computed for this many tokens at once, so even one row gets a matrix product.
  static constexpr size_t kChunk = 2 * kBlockRows;

  // Precomputed gates need only a pointer, so they are looked up further ahead for prefetching.
  static constexpr size_t kLookAhead = 32 * kBlockRows;

  struct States {
    float* token(size_t index) { return buffer.data() + index * stride; }
    Buffer buffer;
    size_t stride = 0;
  };

  // The working memory that one thread needs to run one direction.
  struct alignas(128) Pass {
    Recurrence recurrence;
    std::array<const float*, kLookAhead> input_gates{};
    Buffer projected, room;
    Worker* partner = nullptr;
  };

  // The places to which a direction writes its states. A row that wants none has a null place.
  struct Target {
    std::array<float*, kBlockRows> rows;
    size_t stride;
    bool add;
  };

  size_t state_stride(size_t layer) const;
  Target own_target(States& states, size_t column, bool add) const;
  Target target(size_t layer, size_t direction);
  void run_layer(size_t layer, Worker* partner);
  void run_direction(size_t layer, size_t direction, Pass& pass, const Target& target);
  size_t prepare_gates(size_t layer, size_t direction, Pass& pass, size_t step, size_t live);
  void keep_final_states(size_t direction, const Recurrence& recurrence);
  void attend();
  void write_steps();
  void write(const float* const* sources, float* const* targets, size_t count);
  const float* features(const Sequence& row, size_t position) const;
  size_t live_rows(size_t step, size_t at_most) const;

  const PackedNetwork& network_;
  std::span<const Sequence* const> rows_;
  Strides strides_{};
  std::array<size_t, kBlockRows> starts_{};  // The index of each row's first token in the block.
  States states_[2];                         // The layers take turns at these.
  States backward_, pooled_;
  Pass passes_[2];
  Buffer alpha_, scores_;
};

}  // namespace rnnx::cpu
