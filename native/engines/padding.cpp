#include "engines/padding.hpp"

#include <numeric>

namespace rnnx {
namespace {

// Returns a row's length on each time axis as the graph sees it, which is pad_to if that is set.
Steps steps_of(const Call& call, size_t row) {
  Steps steps{};
  for (size_t axis = 0; axis < call.manifest.axes.size(); ++axis) {
    const int64_t* offsets = call.offsets[axis];
    steps[axis] = call.manifest.pad_to ? call.manifest.pad_to : offsets[row + 1] - offsets[row];
  }
  return steps;
}

// Locates a row's elements in a tensor whose batch and time axes may be at any position.
class Layout {
 public:
  Layout(const Spec& spec, const Shape& shape) : spec_(spec) {
    size_t stride = 1;
    for (size_t i = shape.rank; i--; stride *= size_t(shape.sizes[i])) strides_[i] = stride;
    last_dynamic_ = std::max(spec.batch_axis, spec.time_axis.value_or(0));
  }

  // Calls visit(first, count) for each contiguous range of the row's first `items` steps, in the
  // order in which a ragged batch stores them.
  template <typename Visit>
  void each_run(size_t row, size_t items, Visit visit) const {
    const size_t first = row * strides_[spec_.batch_axis];
    const size_t step = spec_.time_axis ? strides_[*spec_.time_axis] : spec_.item;
    if (step == spec_.item && strides_[last_dynamic_] == step) return visit(first, items * step);
    for (size_t t = 0; t < items; ++t) descend(0, first + t * step, visit);
  }

 private:
  template <typename Visit>
  void descend(size_t axis, size_t first, Visit& visit) const {
    if (axis == last_dynamic_) return visit(first, strides_[axis]);
    for (size_t i = 0; i < size_t(std::max(spec_.shape[axis], int64_t{1})); ++i) {
      descend(axis + 1, first + i * strides_[axis], visit);
    }
  }

  const Spec& spec_;
  std::array<size_t, kMostRank> strides_{};
  size_t last_dynamic_;
};

std::string text_of(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += join(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

}  // namespace

Shape::Shape(const Spec& spec, const SubBatch& sub_batch) : rank(spec.shape.size()) {
  std::ranges::copy(spec.shape, sizes.begin());
  sizes[spec.batch_axis] = int64_t(sub_batch.rows);
  if (spec.time_axis) sizes[*spec.time_axis] = spec.steps_for(sub_batch.steps[spec.axis]);
  bool overflow = false;
  for (size_t i = 0; i < rank; ++i)
    overflow |= __builtin_mul_overflow(elements, sizes[i], &elements);
  if (overflow || __builtin_mul_overflow(elements, width_of(spec.dtype), &bytes)) {
    throw std::bad_alloc();
  }
}

void Shape::require(const Spec& spec, std::span<const int64_t> actual) const {
  const std::span wanted(sizes.data(), rank);
  if (std::ranges::equal(actual, wanted)) return;
  fail(RNNX_INTERNAL, "the graph gave ", spec.name, " the shape ", text_of(actual), ", not ",
       text_of(wanted), "; export the bundle again");
}

void PaddingSession::run(const Call& call) {
  destinations_ = call.outputs;
  order_.resize(call.rows);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, std::greater(), [&](size_t row) { return steps_of(call, row); });
  for (size_t i = 0; i < starts_.size(); ++i) {
    const Spec& spec = manifest_.outputs[i];
    starts_[i].assign(call.rows + 1, 0);
    for (size_t row = 0; row < call.rows; ++row) {
      starts_[i][row + 1] = starts_[i][row] + (spec.time_axis ? call.length(spec, row) : 1);
    }
  }
  for (std::span<const size_t> left = order_; !left.empty();) {
    const SubBatch sub_batch = gather(call, left);
    for (size_t i = 0; i < manifest_.inputs.size(); ++i) pad(call, i, sub_batch, left.data());
    execute(sub_batch, results_);
    for (size_t i = 0; i < call.outputs.size(); ++i) collect(call, i, sub_batch, left.data());
    left = left.subspan(sub_batch.rows);
  }
}

// Takes as many of the leading rows as can run together. A row under half as long as the longest is
// left for the next sub-batch, because it would be mostly padding.
SubBatch PaddingSession::gather(const Call& call, std::span<const size_t> rows) const {
  SubBatch sub_batch{1, steps_of(call, rows[0])};
  while (sub_batch.rows < std::min(rows.size(), size_t(manifest_.max_batch))) {
    const Steps next = steps_of(call, rows[sub_batch.rows]);
    if (manifest_.ignores_padding ? 2 * next[0] < sub_batch.steps[0] : next != sub_batch.steps)
      break;
    SubBatch larger{sub_batch.rows + 1, {}, sub_batch.padded || next != sub_batch.steps};
    for (size_t i = 0; i < kMostAxes; ++i) larger.steps[i] = std::max(next[i], sub_batch.steps[i]);
    if (!accepts(larger)) break;
    sub_batch = larger;
  }
  return sub_batch;
}

void PaddingSession::pad(const Call& call, size_t input, const SubBatch& sub_batch,
                         const size_t* rows) {
  const Spec& spec = manifest_.inputs[input];
  const Shape shape(spec, sub_batch);
  const Layout layout(spec, shape);
  const size_t width = width_of(spec.dtype);
  std::byte* staged = stage(input, shape.bytes);
  if (spec.time_axis) fill(staged, spec.dtype, shape.elements, spec.pad_value);
  for (size_t r = 0; r < sub_batch.rows; ++r) {
    const size_t row = rows[r];
    if (spec.derived()) {
      const auto length = size_t(steps_of(call, row)[spec.axis]);
      const bool mask = spec.role == Role::mask;
      layout.each_run(r, mask ? length : 1, [&](size_t first, size_t count) {
        fill(staged + first * width, spec.dtype, count, mask ? 1 - spec.pad_value : double(length));
      });
      continue;
    }
    size_t from = (spec.time_axis ? size_t(call.offsets[spec.axis][row]) : row) * spec.item;
    layout.each_run(r, spec.time_axis ? call.length(spec, row) : 1,
                    [&](size_t first, size_t count) {
                      call.inputs[input].copy(from, count, staged + first * width, spec.dtype);
                      from += count;
                    });
  }
}

void PaddingSession::collect(const Call& call, size_t output, const SubBatch& sub_batch,
                             const size_t* rows) {
  if (!wanted(output)) return;
  const Spec& spec = manifest_.outputs[output];
  const Layout layout(spec, Shape(spec, sub_batch));
  const View result{results_[output], spec.dtype};
  const std::vector<size_t>& starts = starts_[output];
  const size_t width = width_of(spec.dtype);
  for (size_t r = 0; r < sub_batch.rows; ++r) {
    const size_t row = rows[r];
    std::byte* to = static_cast<std::byte*>(call.outputs[output]) + starts[row] * spec.item * width;
    layout.each_run(r, starts[row + 1] - starts[row], [&](size_t first, size_t count) {
      result.copy(first, count, to, spec.dtype);
      to += count * width;
    });
  }
}

}  // namespace rnnx
