// A network's description, checked against its weights. It knows nothing of any engine.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "rnnx/rnnx.h"

namespace rnnx {

enum class Cell { lstm, gru };
enum class Head { attention, final_state, steps };

// What a caller sees of a network.
struct Signature {
  std::string input, output, attention;  // `attention` is empty unless the head gives it.
  size_t vocabulary = 0;                 // 0 where the input is features.
  size_t input_size = 0, output_size = 0;
  Head head = Head::steps;
  float largest = 1e32f;  // Of a feature, so that a sum of its products stays finite.
};

// y = weight x + bias, with weight row-major [outputs, inputs].
struct Affine {
  const float* weight = nullptr;
  const float* bias = nullptr;
  size_t outputs = 0, inputs = 0;
};

// Gates are stacked in PyTorch's order: i, f, g, o for an LSTM, and r, z, n for a GRU.
struct Direction {
  Affine input, recurrent;
  const float* state = nullptr;  // The first hidden state; null means zero.
};

struct LayerShape {
  Cell cell;
  size_t hidden;
  bool sum;      // The directions are added, not concatenated.
  size_t width;  // Of the layer's output.
};

struct Layer : LayerShape {
  std::vector<Direction> directions;  // Forward, then backward.
};

// Where attention applies tanh: to the states that it scores, and to their weighted mean.
struct AttentionTanh {
  bool states = true, pooled = true;
};

// Borrows the weights that it was parsed from.
struct Network {
  Signature signature;
  const float* embedding = nullptr;
  std::vector<Layer> layers;
  bool append_input = false;
  Affine attention, linear;  // Null weights where absent.
  AttentionTanh tanh;
};

Network parse_network(const char* description, std::span<const rnnx_input> weights);

}  // namespace rnnx
