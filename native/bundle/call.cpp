#include "bundle/call.hpp"

#include <cmath>
#include <utility>

#include "bundle/error.hpp"

namespace rnnx {
namespace {

// No machine can hold a larger tensor, and the size of this one in bytes still fits in 63 bits.
constexpr size_t kMostElements = size_t{1} << 56;
constexpr int64_t kMostRows = INT32_MAX;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(RNNX_INVALID_ARGUMENT, parts...);
}

size_t index_of(const std::vector<Spec>& specs, const char* name, const char* kind) {
  for (size_t i = 0; name && i < specs.size(); ++i) {
    if (!specs[i].derived() && specs[i].name == name) return i;
  }
  std::string names;
  for (const Spec& spec : specs) {
    if (!spec.derived()) names += join(names.empty() ? "'" : ", '", spec.name, "'");
  }
  refuse("the model has no ", kind, " '", name ? name : "", "'; it has ", names);
}

template <typename T>
void check_range(const Spec& spec, size_t row, std::span<const T> values, T least, T most) {
  int bad = 0;  // With no early exit, the loop is vectorised. NaN fails both comparisons.
  for (const T value : values) bad |= !(value >= least) | !(value <= most);
  if (!bad) return;
  const T value = *std::ranges::find_if(values, [&](T v) { return !(v >= least && v <= most); });
  if (spec.vocabulary) {
    refuse("row ", row, ": token id ", +value, " is outside the vocabulary (0 to ", +most, ") of '",
           spec.name, "'");
  }
  refuse("row ", row, ": '", spec.name, "' holds ", +value, ", and takes ",
         spec.dtype == RNNX_FLOAT32 ? "finite " : "", "values from ", +least, " to ", +most);
}

template <typename T>
void check_as(const Manifest& manifest, const Spec& spec, size_t row, std::span<const T> values) {
  if constexpr (std::is_floating_point_v<T>) {
    check_range<T>(spec, row, values, -manifest.largest(), manifest.largest());
  } else if (spec.vocabulary || spec.dtype == RNNX_BOOL) {
    check_range<T>(spec, row, values, 0, T(spec.vocabulary ? spec.vocabulary - 1 : 1));
  } else if (sizeof(T) > width_of(spec.dtype)) {
    check_range<T>(spec, row, values, T(INT32_MIN), T(INT32_MAX));
  }
  if (!spec.ends_rows) return;
  const auto pads = [&](T value) { return double(value) == spec.pad_value; };
  if (const auto end = std::ranges::find_if(values, pads); end != values.end()) {
    refuse("row ", row, ": step ", size_t(end - values.begin()) / spec.item, " of '", spec.name,
           "' holds ", +*end, ", the padding id, which ends a row; leave it out");
  }
}

}  // namespace

void check_row(const Manifest& manifest, const Spec& spec, size_t row, View values, size_t count) {
  with_type(values.dtype,
            [&]<typename T>(T) { check_as<T>(manifest, spec, row, {values.as<T>(), count}); });
}

size_t Call::items(const Spec& spec) const {
  if (spec.role != Role::step) return rows;
  if (padded) return rows * padded;
  if (spec.keeps_length()) return size_t(offsets[spec.axis][rows]);
  size_t steps = 0;
  for (size_t row = 0; row < rows; ++row) steps += length(spec, row);
  return steps;
}

void Call::bind_offsets(const Spec& spec, const int64_t* bounds) {
  if (!bounds || bounds[0] != 0) refuse("'", spec.name, "' needs rows + 1 offsets, from 0");
  if (const int64_t* earlier = std::exchange(offsets[spec.axis], bounds)) {
    const size_t same = size_t(std::mismatch(bounds, bounds + rows + 1, earlier).first - bounds);
    if (same > rows) return;
    refuse("row ", same - 1, ": '", spec.name, "' is not as long as the other inputs of the axis '",
           manifest.axes[spec.axis], "'; give them equal offsets");
  }
  for (size_t row = 0; row < rows; ++row) {
    if (bounds[row + 1] <= bounds[row]) {
      refuse("row ", row, ": the sequence is empty; the offsets of '", spec.name,
             "' must increase");
    }
    const int64_t length = bounds[row + 1] - bounds[row];
    if (length > manifest.max_length) {
      refuse("row ", row, ": its length, ", length, ", is past the bundle's limit of ",
             manifest.max_length, "; split it, or export with a larger ",
             manifest.pad_to ? "--pad-to" : "--max-length");
    }
    if (length < manifest.min_length) {
      refuse("row ", row, ": its length, ", length, ", is under the bundle's least, ",
             manifest.min_length, "; give more steps, or leave the row out");
    }
    if (padded && size_t(length) > padded) {
      refuse("row ", row, ": its length is past padded_length, ", padded);
    }
  }
}

void Call::bind_lengths(int64_t row_count, std::span<const rnnx_input> tensors,
                        int64_t padded_length) {
  if (row_count < 0 || row_count > kMostRows) refuse("rows must be from 0 to ", kMostRows);
  if (padded_length < 0 || padded_length > INT32_MAX) {
    refuse("padded_length must be 0, or the steps of each row");
  }
  rows = size_t(row_count);
  padded = size_t(padded_length);
  offsets = {};
  std::ranges::fill(inputs, View{});
  for (const rnnx_input& input : tensors) {
    const size_t index = index_of(manifest.inputs, input.name, "input");
    const Spec& spec = manifest.inputs[index];
    if (inputs[index].dtype) refuse("'", spec.name, "' is given twice");
    inputs[index].dtype = spec.dtype;
    if (spec.role == Role::step) bind_offsets(spec, input.offsets);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Spec& spec = manifest.inputs[i];
    if (!spec.derived() && !inputs[i].dtype) refuse("the input '", spec.name, "' is missing");
  }
}

// The comparison divides, because a product of the caller's numbers could overflow.
void Call::require_room(const Spec& spec, const void* values, rnnx_dtype dtype,
                        int64_t size) const {
  const size_t count = items(spec);
  if (count && (!values || size < 0 || std::min(size_t(size), kMostElements) / spec.item < count)) {
    refuse("'", spec.name, "' needs ", count, " x ", spec.item, " values, and has ",
           values ? size : 0);
  }
  if (count && uintptr_t(values) % width_of(dtype)) {
    refuse("the values of '", spec.name, "' must be aligned to ", width_of(dtype), " bytes");
  }
}

void Call::bind_inputs(int64_t row_count, std::span<const rnnx_input> tensors,
                       int64_t padded_length) {
  bind_lengths(row_count, tensors, padded_length);
  for (const rnnx_input& input : tensors) {
    const size_t index = index_of(manifest.inputs, input.name, "input");
    const Spec& spec = manifest.inputs[index];
    if (is_integer(spec.dtype) ? !is_integer(input.dtype) : input.dtype != spec.dtype) {
      refuse("'", spec.name, "' must be ",
             is_integer(spec.dtype) ? "int32 or int64" : name_of(spec.dtype));
    }
    require_room(spec, input.values, input.dtype, input.size);
    inputs[index] = {input.values, input.dtype};
  }
}

void Call::bind_outputs(std::span<const rnnx_output> tensors) {
  std::ranges::fill(outputs, nullptr);
  for (const rnnx_output& output : tensors) {
    const size_t index = index_of(manifest.outputs, output.name, "output");
    const Spec& spec = manifest.outputs[index];
    if (output.dtype != spec.dtype) refuse("'", spec.name, "' must be ", name_of(spec.dtype));
    require_room(spec, output.values, output.dtype, output.size);
    if (std::exchange(outputs[index], output.values)) refuse("'", spec.name, "' is given twice");
  }
}

void Call::check_values() const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Spec& spec = manifest.inputs[i];
    if (spec.derived()) continue;
    with_type(inputs[i].dtype, [&]<typename T>(T) {
      const T* values = inputs[i].as<T>();
      for (size_t row = 0; row < rows; ++row) {
        const size_t count = (spec.role == Role::step ? length(spec, row) : 1) * spec.item;
        check_as<T>(manifest, spec, row, {std::exchange(values, values + count), count});
      }
    });
  }
}

void Call::size_outputs(std::span<rnnx_output> tensors) const {
  for (rnnx_output& output : tensors) {
    const Spec& spec = manifest.outputs[index_of(manifest.outputs, output.name, "output")];
    const size_t count = items(spec);
    if (count > kMostElements / spec.item)
      refuse("'", spec.name, "' is too large; split the batch");
    output.dtype = spec.dtype;
    output.size = int64_t(count * spec.item);
  }
}

void Call::write_offsets(std::span<const rnnx_output> tensors) const {
  for (const rnnx_output& output : tensors) {
    if (!output.offsets) continue;
    const Spec& spec = manifest.outputs[index_of(manifest.outputs, output.name, "output")];
    if (spec.role != Role::step) continue;
    if (output.offsets == offsets[spec.axis] && spec.keeps_length()) continue;
    output.offsets[0] = 0;
    for (size_t row = 0; row < rows; ++row) {
      output.offsets[row + 1] = output.offsets[row] + int64_t(length(spec, row));
    }
  }
}

}  // namespace rnnx
