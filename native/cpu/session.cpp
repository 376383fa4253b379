#include "cpu/session.hpp"

#include "cpu/denormals.hpp"

namespace rnnx::cpu {
namespace {

// This limit bounds a thread's memory when the rows are long.
constexpr size_t kBlockTokens = 16384;
// With at most this many rows per thread, it is faster to split the weights than the rows.
constexpr size_t kFewRows = 4;
// Less work than this does not repay waking a thread.
constexpr size_t kMultipliesPerThread = 1'500'000;

}  // namespace

void Session::reserve(size_t rows, size_t tokens) {
  sequences_.reserve(rows);
  order_.reserve(rows);
  blocks_.reserve(rows);
  if (teams_.empty()) teams_.emplace_back(network_);
  teams_[0].runner.reserve(std::min(rows, kBlockRows), tokens, tokens, false);
}

void Session::plan(size_t all_tokens, size_t teams) {
  const auto longer = [](const Sequence* a, const Sequence* b) { return a->length > b->length; };
  if (!std::ranges::is_sorted(order_, longer)) std::ranges::sort(order_, longer);

  // A lone layer that keeps no states needs no limit, so its long rows can share a weight fetch.
  const bool keeps_states = !network_.writes_output(0) || network_.layers[0].sum;
  const size_t parts = std::max(teams, keeps_states ? all_tokens / kBlockTokens + 1 : 1);
  const size_t rows = order_.size(), most_tokens = all_tokens / parts + 1;
  blocks_.clear();
  blocks_.reserve(rows);
  for (size_t end = 0; end < rows;) {
    // Blocks are of even size, because a last block of a few rows would waste a weight fetch.
    const size_t start = end, left = rows - start;
    const size_t most_rows = left / (round_up(left, kBlockRows) / kBlockRows);
    for (size_t tokens = 0; end - start < most_rows && tokens < most_tokens; ++end) {
      tokens += order_[end]->length;
    }
    blocks_.emplace_back(&order_[start], end - start);
  }
}

// Any team may get any block, so each reserves room for the largest. A batch that has run once then
// never allocates again.
void Session::prepare(size_t teams, bool paired) {
  const size_t rows = std::min(order_.size(), kBlockRows), longest = order_[0]->length;
  size_t tokens = 0;
  for (size_t r = 0; r < rows; ++r) tokens += order_[r]->length;
  for (size_t i = 0; i < teams; ++i) {
    teams_[i].runner.reserve(rows, std::min(tokens, kBlockTokens + longest), longest, paired);
    if (paired) teams_[i].partner.start();
  }
}

void Session::run(const Batch& batch) {
  const Signature& signature = network_.signature;
  const Strides strides{batch.ids ? 1 : signature.input_size, signature.output_size,
                        network_.layers.back().hidden};
  const auto at = [](auto* values, size_t index) { return values ? values + index : nullptr; };
  sequences_.resize(batch.rows);
  for (size_t r = 0; r < batch.rows; ++r) {
    const size_t start = size_t(batch.offsets[r]);
    float* state = batch.states ? batch.states[r] : nullptr;
    sequences_[r] = {batch.length(r),
                     at(batch.ids, start),
                     at(batch.features, start * strides.input),
                     at(batch.output, (signature.head == Head::steps ? start : r) * strides.output),
                     at(batch.attention, start),
                     state,
                     state};
  }
  run(sequences_, strides);
}

void Session::run(std::span<const Sequence> rows, Strides strides) {
  if (rows.empty()) return;
  size_t tokens = 0;
  order_.resize(rows.size());
  for (size_t r = 0; r < rows.size(); ++r) tokens += (order_[r] = &rows[r])->length;
  const size_t worth = tokens * network_.multiplies_per_token / kMultipliesPerThread;
  const size_t threads = std::clamp(worth, size_t{1}, threads_);
  // Threads split the directions before the rows, which keeps the blocks large and halves the
  // weights that a core reads.
  const PackedLayer& layer = network_.layers[0];
  const size_t most_rows = layer.directions.size() == 2 ? kBlockRows
                           : layer.shares_steps()       ? kFewRows
                                                        : 0;
  const bool paired = rows.size() <= most_rows * (threads / 2 * 2);
  size_t teams = paired ? threads / 2 : threads;
  plan(tokens, teams);
  teams = std::min(teams, blocks_.size());
  while (teams_.size() < teams) teams_.emplace_back(network_);
  prepare(teams, paired);
  next_block_ = 0;
  [[maybe_unused]] const FlushDenormals flush;
  work(strides, 0, teams, paired);
}

// Wakes the teams as a binary tree: the first team of a range wakes the leader of its second half.
void Session::work(Strides strides, size_t first, size_t end, bool paired) {
  if (const size_t middle = (first + end) / 2; middle > first) {
    return teams_[middle].leader.share([&] { work(strides, middle, end, paired); },
                                       [&] { work(strides, first, middle, paired); });
  }
  Team& team = teams_[first];
  for (size_t block; (block = next_block_++) < blocks_.size();) {
    team.runner.run(blocks_[block], strides, paired ? &team.partner : nullptr);
  }
}

}  // namespace rnnx::cpu
