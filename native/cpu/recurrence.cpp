#include "cpu/recurrence.hpp"

namespace rnnx::cpu {

namespace {

// The candidate's product writes whole vectors from the start of the n gate.
size_t gate_stride(const PackedLayer& layer) {
  const PackedDirection& weights = layer.directions[0];
  return weights.recurrent.stride() + (weights.candidate ? weights.candidate->stride() : 0);
}

}  // namespace

void Recurrence::reserve(const PackedLayer& layer, size_t rows) {
  const size_t stride = round_up(layer.hidden);
  gates_.reserve(std::max(rows, size_t{4}) * gate_stride(layer));
  room_.reserve(layer.directions[0].recurrent.room(rows));
  scratch_.reserve(kCellRows * stride);
  cells_.reserve(rows * stride);
  states_.reserve(2 * rows * stride);
}

void Recurrence::start(const PackedNetwork& network, size_t layer, size_t direction,
                       std::span<const Sequence* const> rows) {
  activations_ = &network.activations;
  layer_ = &network.layers[layer];
  weights_ = &layer_->directions[direction];
  const size_t hidden = layer_->hidden;
  const bool lstm = layer_->cell == Cell::lstm;
  cell_ = activations_->cells[size_t(layer_->cell)];
  steps_ = 0;
  carried_ = false;
  shared_start_ = !layer_->reset_first;
  stride_ = round_up(hidden);
  gate_stride_ = gate_stride(*layer_);
  for (size_t r = 0; r < rows.size(); ++r) {
    const float* given = rows[r]->first_state;
    const float* first = (given ? given : network.initial_state.data()) + weights_->state;
    if (given) shared_start_ = false;
    h_[0][r] = states_.data() + r * stride_;
    h_[1][r] = states_.data() + (rows.size() + r) * stride_;
    std::copy_n(first, hidden, h_[0][r]);
    if (lstm) std::copy_n(first + hidden, hidden, cells_.data() + r * stride_);
  }
}

void Recurrence::finish(std::span<const Sequence* const> rows) const {
  const size_t hidden = layer_->hidden;
  for (size_t r = 0; r < rows.size(); ++r) {
    if (!rows[r]->last_state) continue;
    float* last = rows[r]->last_state + weights_->state;
    std::copy_n(state(r, rows[r]->length), hidden, last);
    if (layer_->cell == Cell::lstm) std::copy_n(cells_.data() + r * stride_, hidden, last + hidden);
  }
}

void Recurrence::advance(Step& step, Worker* partner) {
  const bool ascending = steps_ % 2, known = !steps_ && shared_start_;
  step.recurrent = known ? weights_->first_gates.data() : gates_.data();
  step.recurrent_stride = known ? 0 : gate_stride_;
  step.scratch = scratch_.data();
  step.previous = h_[ascending][0];
  step.h = h_[!ascending][0];
  step.c = cells_.data();
  step.state_stride = stride_;
  step.reset_first = layer_->reset_first;
  const bool single = steps_ && step.rows == 1 && layer_->bounds.size() > 2 && !partner;
  single ? advance_single_row(step, ascending) : advance_rows(step, ascending, partner);
  carried_ = single;
  ++steps_;
}

void Recurrence::advance_rows(Step& step, bool ascending, Worker* partner) {
  const std::vector<size_t>& bounds = layer_->bounds;
  step.bounds = bounds.data();
  step.slices = bounds.size() - 1;
  share_slices(*layer_, partner, [&](size_t begin, size_t end) {
    for (size_t i = 0; step.recurrent_stride && i < end - begin; ++i) {
      const size_t slice = ascending ? begin + i : end - 1 - i;
      weights_->recurrent.multiply(
          slice, {h_[ascending], step.rows, gates_.data(), gate_stride_, 0, bounds[slice + 1],
                  layer_->hidden, !ascending, nullptr, nullptr, room_.data()});
    }
  });
  if (step.reset_first) reset_and_multiply(step, ascending);
  cell_(step);
}

void Recurrence::reset_and_multiply(Step& step, bool ascending) {
  const size_t hidden = layer_->hidden;
  activations_->reset(step);
  weights_->candidate->multiply({h_[!ascending], step.rows, gates_.data() + 2 * hidden,
                                 gate_stride_, 0, hidden, hidden, !ascending, nullptr, nullptr,
                                 room_.data()});
}

// Steps take turns at two pairs of rows of the gates. A pair holds a step's own sums, and those
// that it starts for the next step.
void Recurrence::advance_single_row(Step& step, bool ascending) {
  const float* const old_and_new[] = {h_[ascending][0], h_[!ascending][0]};
  const size_t slices = layer_->bounds.size() - 1, hidden = layer_->hidden;
  float* own = gates_.data() + (ascending ? 0 : 2) * gate_stride_;
  float* carried = gates_.data() + (ascending ? 3 : 1) * gate_stride_;
  float *lower = ascending ? own : carried, *upper = ascending ? carried : own;
  step.recurrent = own;
  step.slices = 1;
  for (size_t i = 0; i < slices; ++i) {
    const size_t slice = ascending ? i : slices - 1 - i;
    step.bounds = &layer_->bounds[slice];
    const size_t begin = step.bounds[0], end = step.bounds[1];
    const auto start = [&](float* sums, size_t first, size_t split, size_t last) {
      if (first == last || (sums == carried && carried_)) return;
      weights_->recurrent.multiply(slice, {old_and_new, sums == own ? 2u : 1u, sums, gate_stride_,
                                           first, split, last, !ascending});
    };
    start(lower, 0, begin, begin);
    start(upper, end, end, hidden);
    weights_->recurrent.multiply(slice,
                                 {old_and_new, 1, own, gate_stride_, begin, end, end, !ascending,
                                  begin ? lower : nullptr, end < hidden ? upper : nullptr});
    cell_(step);
  }
}

}  // namespace rnnx::cpu
