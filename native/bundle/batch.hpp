// A batch in the form that the fused kernels take. It has been validated, and they trust it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rnnx {

struct Batch {
  size_t rows = 0;
  const int64_t* offsets = nullptr;
  const int32_t* ids = nullptr;  // Exactly one of `ids` and `features` is set.
  const float* features = nullptr;
  float* output = nullptr;  // An output is null if the caller does not want it.
  float* attention = nullptr;
  size_t padded = 0;  // On a GPU, the steps that each row takes up; 0 if rows are ragged.
  float* const* states = nullptr;  // On a CPU, a state for each row to start from and to update.

  size_t start(size_t row) const { return padded ? row * padded : size_t(offsets[row]); }
  size_t extent() const { return start(rows); }  // Counts steps, including any padding.
  size_t length(size_t row) const { return size_t(offsets[row + 1] - offsets[row]); }
  size_t tokens() const { return size_t(offsets[rows]); }
};

}  // namespace rnnx
