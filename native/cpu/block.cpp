#include "cpu/block.hpp"

#include <utility>

namespace rnnx::cpu {
namespace {

void add(const float* from, size_t count, float* to) {
  for (size_t j = 0; j < count; ++j) to[j] += from[j];
}

size_t position(const Sequence& row, size_t step, bool backward) {
  return backward ? row.length - 1 - step : step;
}

}  // namespace

// Returns the floats per token of a layer's output.
size_t BlockRunner::state_stride(size_t index) const {
  const bool last = index + 1 == network_.layers.size();
  const size_t appended = last && network_.append_input ? network_.signature.input_size : 0;
  return network_.writes_output(index) ? 0 : round_up(network_.layers[index].width + appended);
}

void BlockRunner::reserve(size_t rows, size_t tokens, size_t longest, bool paired) {
  for (size_t index = 0; index < network_.layers.size(); ++index) {
    const PackedLayer& layer = network_.layers[index];
    states_[index % 2].buffer.reserve(tokens * state_stride(index));
    const size_t passes = paired ? layer.directions.size() : 1;
    if (passes == 2 && layer.sum) backward_.buffer.reserve(tokens * round_up(layer.hidden));
    const PackedDirection& weights = layer.directions[0];
    for (Pass& pass : std::span(passes_, passes)) {
      pass.recurrence.reserve(layer, rows);
      if (weights.table.data()) continue;
      pass.projected.reserve(std::min(tokens, kChunk) * weights.input.stride());
      pass.room.reserve(weights.input.room(kChunk));
    }
  }
  pooled_.stride = round_up(network_.layers.back().width);
  pooled_.buffer.reserve(rows * pooled_.stride);
  const Head head = network_.signature.head;
  if (head == Head::attention) alpha_.reserve(longest);
  const size_t written = head == Head::steps ? std::min(tokens, kChunk) : rows;
  if (network_.linear) scores_.reserve(written * network_.linear->stride());
}

void BlockRunner::run(std::span<const Sequence* const> rows, Strides strides, Worker* partner) {
  rows_ = rows;
  strides_ = strides;
  for (size_t r = 1; r < rows.size(); ++r) starts_[r] = starts_[r - 1] + rows[r - 1]->length;

  const size_t last = network_.layers.size() - 1;
  for (size_t layer = 0; layer <= last; ++layer) run_layer(layer, partner);

  const Head head = network_.signature.head;
  if (head == Head::steps) return network_.writes_output(last) ? void() : write_steps();
  if (head == Head::attention) attend();
  const float* sources[kBlockRows];
  float* targets[kBlockRows];
  size_t count = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    sources[count] = pooled_.token(r);
    if ((targets[count] = rows[r]->output)) ++count;
  }
  write(sources, targets, count);
}

BlockRunner::Target BlockRunner::own_target(States& states, size_t column, bool add) const {
  Target target{{}, states.stride, add};
  for (size_t r = 0; r < rows_.size(); ++r) target.rows[r] = states.token(starts_[r]) + column;
  return target;
}

BlockRunner::Target BlockRunner::target(size_t index, size_t direction) {
  const PackedLayer& layer = network_.layers[index];
  const bool add = direction && layer.sum, beside = direction && !layer.sum;
  if (!network_.writes_output(index))
    return own_target(states_[index % 2], beside * layer.hidden, add);
  Target target{{}, strides_.output, add};
  for (size_t r = 0; network_.signature.head == Head::steps && r < rows_.size(); ++r) {
    if (rows_[r]->output) target.rows[r] = rows_[r]->output + beside * strides_.direction;
  }
  return target;
}

void BlockRunner::run_layer(size_t index, Worker* partner) {
  const PackedLayer& layer = network_.layers[index];
  const bool last = index + 1 == network_.layers.size();
  states_[index % 2].stride = state_stride(index);
  const bool keep_final = last && network_.signature.head == Head::final_state;
  passes_[0].partner = layer.shares_steps() ? partner : nullptr;
  if (!partner || layer.directions.size() == 1) {
    for (size_t d = 0; d < layer.directions.size(); ++d) {
      run_direction(index, d, passes_[0], target(index, d));
      if (keep_final) keep_final_states(d, passes_[0].recurrence);
    }
    return;
  }
  // Two threads cannot add to the same states, so the backward ones are set aside until the end.
  backward_.stride = round_up(layer.hidden);
  const Target forward = target(index, 0);
  const Target backward = layer.sum ? own_target(backward_, 0, false) : target(index, 1);
  partner->share([&] { run_direction(index, 1, passes_[1], backward); },
                 [&] { run_direction(index, 0, passes_[0], forward); });
  for (size_t d = 0; keep_final && d < 2; ++d) keep_final_states(d, passes_[d].recurrence);
  for (size_t r = 0; layer.sum && r < rows_.size(); ++r) {
    for (size_t t = 0; forward.rows[r] && t < rows_[r]->length; ++t) {
      add(backward_.token(starts_[r] + t), layer.hidden, forward.rows[r] + t * forward.stride);
    }
  }
}

void BlockRunner::run_direction(size_t index, size_t direction, Pass& pass, const Target& target) {
  const bool backward = direction || network_.layers[index].reverse;
  pass.recurrence.start(network_, index, direction, rows_);
  float* out[kBlockRows];
  Step step{};
  step.out = out;
  step.add = target.add;
  size_t live = rows_.size(), prepared = prepare_gates(index, direction, pass, 0, live);
  step.input = pass.input_gates.data();
  for (size_t t = 0; live; ++t) {
    for (size_t r = 0; r < live; ++r) {
      float* first = target.rows[r];
      out[r] = first ? first + position(*rows_[r], t, backward) * target.stride : nullptr;
    }
    step.rows = std::exchange(live, live_rows(t + 1, live));
    step.upcoming = step.input + step.rows;
    step.upcoming_rows = t + 1 < prepared ? live : 0;
    pass.recurrence.advance(step, pass.partner);
    step.input = step.upcoming;
    if (live && t + 1 == prepared) {
      prepared = prepare_gates(index, direction, pass, t + 1, live);
      step.input = pass.input_gates.data();
    }
  }
  pass.recurrence.finish(rows_);
}

// Points pass.input_gates at the gates of as many whole steps as fit, starting at `step`. Returns
// the first step that did not fit.
size_t BlockRunner::prepare_gates(size_t index, size_t direction, Pass& pass, size_t step,
                                  size_t live) {
  const PackedLayer& layer = network_.layers[index];
  const PackedDirection& weights = layer.directions[direction];
  const float* table = weights.table.data();
  const size_t stride = weights.input.stride(), most = table ? kLookAhead : kChunk;
  size_t count = 0;
  for (; live && count + live <= most; live = live_rows(++step, live)) {
    for (size_t r = 0; r < live; ++r) {
      const Sequence& row = *rows_[r];
      const size_t t = position(row, step, direction || layer.reverse);
      pass.input_gates[count++] = table   ? table + size_t(row.ids[t * strides_.input]) * stride
                                  : index ? states_[(index - 1) % 2].token(starts_[r] + t)
                                          : features(row, t);
    }
  }
  // A lookup in a large table misses the TLB. Misses that come together are served side by side,
  // while one in the middle of a step would stall it.
  for (size_t i = 0; table && i < count; ++i) {
    __builtin_prefetch(pass.input_gates[i], 0, 2);
    __builtin_prefetch(pass.input_gates[i] + stride - 1, 0, 2);
  }
  if (!table) {
    float* projected = pass.projected.data();
    const size_t depth = weights.input.depth();
    Product product{pass.input_gates.data(), count, projected, stride, 0, depth, depth};
    product.room = pass.room.data();
    share_slices(layer, pass.partner, [&](size_t slice, size_t end) {
      for (; slice < end; ++slice) weights.input.multiply(slice, product);
    });
    for (size_t i = 0; i < count; ++i) pass.input_gates[i] = projected + i * stride;
  }
  return step;
}

void BlockRunner::keep_final_states(size_t direction, const Recurrence& recurrence) {
  const PackedLayer& layer = network_.layers.back();
  for (size_t r = 0; r < rows_.size(); ++r) {
    const float* h = recurrence.state(r, rows_[r]->length);
    if (direction && layer.sum) {
      add(h, layer.hidden, pooled_.token(r));
    } else {
      std::copy_n(h, layer.hidden, pooled_.token(r) + direction * layer.hidden);
    }
  }
}

void BlockRunner::attend() {
  States& states = states_[(network_.layers.size() - 1) % 2];
  float* alpha = alpha_.data();
  for (size_t r = 0; r < rows_.size(); ++r) {
    const Sequence& row = *rows_[r];
    network_.activations.attend(states.token(starts_[r]), row.length, states.stride,
                                network_.layers.back().width, network_.attention.data(),
                                network_.tanh.states, network_.tanh.pooled, alpha,
                                pooled_.token(r));
    if (row.attention) std::copy_n(alpha, row.length, row.attention);
  }
}

void BlockRunner::write_steps() {
  States& states = states_[(network_.layers.size() - 1) % 2];
  const float* sources[kChunk];
  float* targets[kChunk];
  size_t count = 0;
  for (size_t r = 0; r < rows_.size(); ++r) {
    const Sequence& row = *rows_[r];
    for (size_t t = 0; row.output && t < row.length; ++t) {
      float* state = states.token(starts_[r] + t);
      if (network_.append_input) {
        std::copy_n(features(row, t), network_.signature.input_size,
                    state + network_.layers.back().width);
      }
      sources[count] = state;
      targets[count] = row.output + t * strides_.output;
      if (++count == kChunk) write(sources, targets, std::exchange(count, 0));
    }
  }
  write(sources, targets, count);
}

// Writes to the caller's output, through the linear layer if there is one.
void BlockRunner::write(const float* const* sources, float* const* targets, size_t count) {
  const std::optional<Matrix>& linear = network_.linear;
  if (linear) linear->multiply(sources, count, scores_.data());
  for (size_t i = 0; i < count; ++i) {
    std::copy_n(linear ? scores_.data() + i * linear->stride() : sources[i],
                network_.signature.output_size, targets[i]);
  }
}

const float* BlockRunner::features(const Sequence& row, size_t position) const {
  const size_t at = position * strides_.input;
  return row.ids ? network_.embedding + size_t(row.ids[at]) * network_.signature.input_size
                 : row.features + at;
}

size_t BlockRunner::live_rows(size_t step, size_t at_most) const {
  while (at_most && rows_[at_most - 1]->length <= step) --at_most;
  return at_most;
}

}  // namespace rnnx::cpu
