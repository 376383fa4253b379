// The rows of a batch as the CPU kernels take them, wherever the caller keeps their values.
// The kernels trust all of this, and touch no memory beyond what it describes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rnnx::cpu {

// A state is Model::state_size() floats: layer after layer and direction after direction, the
// hidden state, followed in an LSTM by the cell state.
struct Sequence {
  size_t length = 0;             // At least 1.
  const int32_t* ids = nullptr;  // The first step's input. Exactly one of these two is set.
  const float* features = nullptr;
  float* output = nullptr;  // The first step's output, or the row's. Null if it is not wanted.
  float* attention = nullptr;
  const float* first_state = nullptr;  // Null means the network's initial state.
  float* last_state = nullptr;         // Null if it is not wanted. It may be `first_state`.
};

// Distances in elements, which all sequences of a batch share.
struct Strides {
  size_t input, output;  // From one step to the next.
  // From a step's forward state to its backward one, where the output is those two states.
  size_t direction;
};

}  // namespace rnnx::cpu
