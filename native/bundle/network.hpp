// The network that the fused engines run: a description, validated against its weights.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rnnx/rnnx.h"

namespace rnnx {

// The largest magnitude of an input feature, chosen so that a sum of its products stays finite.
constexpr float kLargestFeature = 1e32f;

// The engines precompute the first layer's input gates for every token id, unless that table would
// be larger than this. They then project the embeddings at run time, with identical results.
constexpr size_t kTableBudgetBytes = size_t{256} << 20;

enum class Cell { lstm, gru, tanh, relu };  // Only the CPU runs the last two, the plain RNNs.
enum class Head { attention, final_state, steps };

// The arithmetic of int8 or, for the last, of fp16; see docs/native.md. Bundles passed their gate
// with one of these, so a change to the results needs a new name.
enum class Quantization { plain, equalized, int16 };

// The names and sizes of a network's input and outputs.
struct Signature {
  std::string input, output, attention;  // `attention` is empty unless the head gives it.
  size_t vocabulary = 0;                 // This is 0 if the input is features.
  size_t input_size = 0, output_size = 0;
  Head head = Head::steps;
  float largest = kLargestFeature;  // The limit on an input feature.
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
  const float* state = nullptr;  // The initial hidden state; null means zeros.
};

struct LayerShape {
  Cell cell;
  size_t hidden;
  bool sum;      // The directions are added, not concatenated.
  size_t width;  // The size of the layer's output.
  // No description sets these, and only the CPU runs them.
  bool reverse = false;      // The only direction runs backward.
  bool reset_first = false;  // A GRU resets its state before the product, not after it.
  float largest_state = 1;   // The limit on a hidden state.
};

struct Layer : LayerShape {
  std::vector<Direction> directions;  // Forward, then backward.
};

// Where attention applies tanh: to the states that it scores, and to their weighted mean.
struct AttentionTanh {
  bool states = true, pooled = true;
};

// A Network points into the weights that it was parsed from, and does not own them.
struct Network {
  Signature signature;
  const float* embedding = nullptr;
  // If this is set, an engine may keep it and read `embedding` in place instead of copying it.
  std::shared_ptr<const void> embedding_owner;
  std::vector<Layer> layers;
  bool append_input = false;
  Affine attention, linear;  // Their weights are null if the network lacks them.
  AttentionTanh tanh;
  Quantization quantization = Quantization::plain;
};

Network parse_network(const char* description, std::span<const rnnx_input> weights);

}  // namespace rnnx
