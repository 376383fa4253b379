// Describes a network's tensors and states as a manifest does.
#pragma once

#include "bundle/error.hpp"
#include "bundle/manifest.hpp"

namespace rnnx {

inline Spec spec_of(const std::string& name, bool per_step, size_t width) {
  Spec spec;
  spec.name = name;
  spec.role = per_step ? Role::step : Role::row;
  spec.shape.assign(per_step ? 2 : 1, 0);
  if (per_step) spec.time_axis = 1;
  if (width) spec.shape.push_back(int64_t(spec.item = width));
  return spec;
}

// Returns the states that the kernels carry for a stream, in their order, and then `started`. A
// network that cannot stream has none.
inline std::vector<Spec> states_of(const Network& network) {
  if (network.signature.head == Head::attention) return {};
  std::vector<Spec> states;
  for (size_t k = 0; k < network.layers.size(); ++k) {
    const Layer& layer = network.layers[k];
    if (layer.directions.size() > 1 || layer.reverse) return {};
    states.push_back(spec_of(join("hidden.", k), false, layer.hidden));
    if (layer.cell == Cell::lstm) states.push_back(spec_of(join("cell.", k), false, layer.hidden));
  }
  states.push_back(spec_of("started", false, 1));
  return states;
}

// The kernels write to a stream's state, so the manifest's description of it must be theirs.
inline void require_same_states(const Manifest& manifest, const Network& network) {
  std::vector<Spec> own = states_of(network);
  if (own.size() == manifest.stream->states.size() + 1) own.pop_back();
  const auto same = [](const Spec& a, const Spec& b) {
    return a.name == b.name && a.item == b.item && a.dtype == b.dtype;
  };
  std::vector<Spec> carried;
  const Manifest whole = manifest.for_streams();
  for (const auto& state : whole.stream->states) carried.push_back(whole.inputs[state.input]);
  if (own.empty() || !std::ranges::equal(own, carried, same)) {
    fail(RNNX_INVALID_MODEL, "the states of the bundle's streams are not those of its network; ",
         "export the bundle again");
  }
}

// Returns a manifest with only the network's own tensors and states, and no limits or padding.
inline Manifest manifest_of(const Network& network) {
  const Signature& signature = network.signature;
  Manifest manifest;
  manifest.axes = {"time"};
  manifest.max_batch = manifest.max_length = kLongestRow;
  Spec& input = manifest.inputs.emplace_back(
      spec_of(signature.input, true, signature.vocabulary ? 0 : signature.input_size));
  if ((input.vocabulary = int64_t(signature.vocabulary))) input.dtype = RNNX_INT32;
  manifest.outputs = {
      spec_of(signature.output, signature.head == Head::steps, signature.output_size)};
  if (!signature.attention.empty()) {
    manifest.outputs.push_back(spec_of(signature.attention, true, 0));
  }
  const std::vector<Spec> states = states_of(network);
  if (states.empty()) {
    manifest.obstacles["stream"] = "its network has attention or a bidirectional layer";
    return manifest;
  }
  Streaming& stream = manifest.stream.emplace();
  stream.lifted_inputs = stream.lifted_outputs = states;
  for (size_t i = 0; i < states.size(); ++i) stream.states.push_back({i + 1, i + 1});
  return manifest;
}

}  // namespace rnnx
