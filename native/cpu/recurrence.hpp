// One direction's state, advanced a step at a time.
//
// A single row uses each weight once per step, so the cache limits its speed, not the multipliers.
// To fetch less, the hidden units are cut into slices, which odd steps update from first to last
// and even steps from last to first. When a slice's turn comes, the slices before it already have
// their new state. One fetch of the weights from those slices thus serves two steps: this step's
// sum over the old state, and the start of the next step's sum over the new one. The next step goes
// the other way, and fetches the rest.
//
// A slice's gates are therefore two sums, over the units up to its end and over those after it.
// Batches of several rows add their terms in the same way, so the bits depend neither on the batch
// nor on the step at which a sequence was cut into chunks.
#pragma once

#include "cpu/packed.hpp"
#include "cpu/sequence.hpp"
#include "cpu/worker.hpp"

namespace rnnx::cpu {

// A block has enough rows to amortize the weight fetches, and few enough for their states to fit
// L2.
constexpr size_t kBlockRows = 48;

// Calls visit(first, end) on the slices, or on each half of them if there is a partner.
template <typename Visit>
void share_slices(const PackedLayer& layer, Worker* partner, Visit visit) {
  const size_t slices = layer.bounds.size() - 1, half = slices / 2;
  if (!partner) return visit(0, slices);
  partner->share([&] { visit(half, slices); }, [&] { visit(0, half); }, true);
}

class Recurrence {
 public:
  void reserve(const PackedLayer& layer, size_t rows);

  // Takes the rows' first states. There must be no more rows than were reserved.
  void start(const PackedNetwork& network, size_t layer, size_t direction,
             std::span<const Sequence* const> rows);

  // Writes the rows' last states, once each has run all of its steps.
  void finish(std::span<const Sequence* const> rows) const;

  // Runs one step. The caller sets the step's row count, inputs and outputs, and the count may only
  // fall from step to step. If there is a `partner`, it computes half of the product.
  void advance(Step& step, Worker* partner);

  // Returns a row's hidden state. `steps` must be the number of steps that the row has run.
  const float* state(size_t row, size_t steps) const { return h_[steps % 2][row]; }

 private:
  void advance_rows(Step& step, bool ascending, Worker* partner);
  void advance_single_row(Step& step, bool ascending);
  void reset_and_multiply(Step& step, bool ascending);

  const Activations* activations_ = nullptr;
  void (*cell_)(const Step&) = nullptr;
  const PackedLayer* layer_ = nullptr;
  const PackedDirection* weights_ = nullptr;
  size_t steps_ = 0, stride_ = 0, gate_stride_ = 0;
  bool shared_start_ = false;  // Whether every row starts from the initial state.
  bool carried_ = false;       // Whether the previous step started this step's sums.
  float* h_[2][kBlockRows] = {};
  Buffer states_, cells_, gates_, scratch_, room_;
};

}  // namespace rnnx::cpu
