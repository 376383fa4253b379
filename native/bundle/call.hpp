// Validates a caller's tensors against a manifest, so that the engines can trust them.
#pragma once

#include <array>
#include <span>

#include "bundle/manifest.hpp"

namespace rnnx {

// Throws unless the model takes these values in one row of an input.
void check_row(const Manifest& manifest, const Spec& spec, size_t row, View values, size_t count);

// A session reuses one Call for all its batches. It allocates only in its constructor.
class Call {
 public:
  explicit Call(const Manifest& from)
      : manifest(from), inputs(from.inputs.size()), outputs(from.outputs.size()) {}

  // bind_lengths reads only the names and offsets. bind_inputs also checks types and sizes, but
  // reads no values, because they may be on a GPU.
  void bind_lengths(int64_t row_count, std::span<const rnnx_input> tensors,
                    int64_t padded_length = 0);
  void bind_inputs(int64_t row_count, std::span<const rnnx_input> tensors,
                   int64_t padded_length = 0);
  void bind_outputs(std::span<const rnnx_output> tensors);

  // Checks the range of every input value. The inputs must be in host memory.
  void check_values() const;

  // Sets the outputs' types and sizes.
  void size_outputs(std::span<rnnx_output> tensors) const;
  void write_offsets(std::span<const rnnx_output> tensors) const;

  // Returns the number of steps in one row of a per-step tensor.
  size_t length(const Spec& spec, size_t row) const {
    return size_t(spec.steps_for(offsets[spec.axis][row + 1] - offsets[spec.axis][row]));
  }

  // Returns the number of rows of a per-row tensor, or of steps, with padding, of a per-step one.
  size_t items(const Spec& spec) const;

  const Manifest& manifest;
  size_t rows = 0;
  size_t padded = 0;  // On a GPU, the steps that each row takes up; 0 if rows are ragged.
  std::array<const int64_t*, kMostAxes> offsets{};  // For each time axis.
  std::vector<View> inputs;                         // In the manifest's order.
  std::vector<void*> outputs;                       // In the manifest's order; null if not wanted.

 private:
  void bind_offsets(const Spec& spec, const int64_t* bounds);
  void require_room(const Spec& spec, const void* values, rnnx_dtype dtype, int64_t size) const;
};

}  // namespace rnnx
