// A network's weights, laid out for the kernels. They never change after construction.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "cpu/matrix.hpp"

namespace rnnx::cpu {

struct Quantized {
  std::optional<Rounding> input, recurrent;  // A product without one is in fp32.
};

struct PackedDirection {
  PackedDirection(const Direction& direction, const LayerShape& layer,
                  std::span<const size_t> bounds, const Kernels& kernels, Quantized quantized);

  Matrix input, recurrent;
  std::optional<Matrix> candidate;  // The n gate, which `recurrent` lacks if the GRU resets first.
  size_t state = 0;                 // Where this direction's hidden state lies in a row's state.
  Buffer first_gates;               // The initial state's recurrent gates, which rows share.
  Buffer table;                     // The precomputed input gates of every token id, or empty.
};

struct PackedLayer : LayerShape {
  std::vector<size_t> bounds;  // The boundaries of the slices of hidden units; see recurrence.hpp.
  std::vector<PackedDirection> directions;

  // Returns whether two threads should split each step. That pays if there is no second direction
  // to give away and a step outlasts the synchronization; at 256 units it only broke even.
  bool shares_steps() const { return directions.size() == 1 && hidden >= 512 && bounds.size() > 2; }
};

struct PackedNetwork {
  PackedNetwork(const Network& network, const Kernels& kernels, std::string_view precision);

  // Returns whether a layer's states go straight to the output, if anywhere. Otherwise a head or
  // another layer reads them from working memory.
  bool writes_output(size_t layer) const {
    const bool bare = signature.head == Head::steps && !linear && !append_input;
    return layer + 1 == layers.size() && (bare || signature.head == Head::final_state);
  }

  const Activations& activations;
  Signature signature;
  bool append_input;
  const float* embedding = nullptr;  // Null where the precomputed gate tables replace it.
  std::shared_ptr<const void> embedding_owner;
  std::vector<PackedLayer> layers;
  std::vector<float> initial_state;  // See Sequence for the layout.
  Buffer attention;
  AttentionTanh tanh;
  std::optional<Matrix> linear;
  size_t multiplies_per_token = 0;
};

}  // namespace rnnx::cpu
