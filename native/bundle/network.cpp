#include "bundle/network.hpp"

#include <nlohmann/json.hpp>

#include "bundle/error.hpp"

namespace rnnx {
namespace {

using Json = nlohmann::json;

// This limit keeps a product of two sizes far from overflowing size_t.
constexpr size_t kLargestSize = size_t{1} << 28;

size_t size_of(const Json& object, const char* key, size_t most = kLargestSize) {
  const Json& value = object.at(key);
  if (!value.is_number_unsigned() || value < 1 || value > most) {
    fail(RNNX_INVALID_MODEL, "the network's '", key, "' must be from 1 to ", most);
  }
  return value;
}

template <typename T>
T choice(const Json& object, const char* key,
         std::initializer_list<std::pair<const char*, T>> choices) {
  const std::string chosen = object.at(key);
  for (const auto& [name, value] : choices) {
    if (chosen == name) return value;
  }
  fail(RNNX_INVALID_MODEL, "the network's '", key, "' is '", chosen,
       "', which is not supported; correct it, or upgrade rnnx");
}

struct Weights {
  const float* optional(const std::string& name, size_t size) const {
    for (const rnnx_input& tensor : tensors) {
      if (!tensor.name || name != tensor.name) continue;
      if (tensor.dtype != RNNX_FLOAT32 || !tensor.values || size_t(tensor.size) != size) {
        fail(RNNX_INVALID_MODEL, "weight '", name, "' must be ", size, " float32 values");
      }
      return static_cast<const float*>(tensor.values);
    }
    return nullptr;
  }

  const float* required(const std::string& name, size_t size) const {
    const float* values = optional(name, size);
    if (!values) fail(RNNX_INVALID_MODEL, "weight '", name, "' is missing");
    return values;
  }

  Affine affine(const std::string& name, size_t outputs, size_t inputs) const {
    return {required(name + ".weight", outputs * inputs), required(name + ".bias", outputs),
            outputs, inputs};
  }

  std::span<const rnnx_input> tensors;
};

Layer parse_layer(const Json& json, const Weights& weights, size_t index, size_t inputs) {
  Layer layer;
  layer.cell = choice<Cell>(json, "cell", {{"lstm", Cell::lstm}, {"gru", Cell::gru}});
  layer.hidden = size_of(json, "hidden");
  layer.sum = choice<bool>(json, "merge", {{"concat", false}, {"sum", true}});
  const size_t directions = size_of(json, "directions", 2);
  layer.width = layer.hidden * (layer.sum ? 1 : directions);
  const size_t gates = layer.hidden * (layer.cell == Cell::lstm ? 4 : 3);
  for (size_t d = 0; d < directions; ++d) {
    const std::string name = "layers." + std::to_string(index) + (d ? ".backward" : ".forward");
    layer.directions.push_back({weights.affine(name + ".input", gates, inputs),
                                weights.affine(name + ".recurrent", gates, layer.hidden),
                                weights.optional(name + ".state", layer.hidden)});
  }
  return layer;
}

Network parse(const Json& json, const Weights& weights) {
  Network network;
  Signature& signature = network.signature;
  signature.input = json.at("input");
  signature.output = json.at("output");
  size_t width = signature.input_size = size_of(json, "input_size");
  if (json.contains("vocabulary")) {
    signature.vocabulary = size_of(json, "vocabulary");
    network.embedding = weights.required("embedding", signature.vocabulary * width);
  }
  if (!json.at("layers").is_array()) fail(RNNX_INVALID_MODEL, "the network's 'layers' is no list");
  for (const Json& layer : json.at("layers")) {
    network.layers.push_back(parse_layer(layer, weights, network.layers.size(), width));
    width = network.layers.back().width;
  }
  if (network.layers.empty()) fail(RNNX_INVALID_MODEL, "the network has no layers");

  signature.head = choice<Head>(
      json, "head",
      {{"attention", Head::attention}, {"final", Head::final_state}, {"steps", Head::steps}});
  if (signature.head == Head::attention) {
    signature.attention = json.value("attention_output", "");
    network.tanh = {json.value("tanh_states", true), json.value("tanh_pooled", true)};
    network.attention = weights.affine("attention", 1, width);
  }
  network.append_input = json.value("append_input", false);
  if (network.append_input) {
    if (signature.head != Head::steps) {
      fail(RNNX_INVALID_MODEL, "the network's 'append_input' needs the head 'steps'");
    }
    width += signature.input_size;
  }
  if (json.contains("linear")) {
    network.linear = weights.affine("linear", size_of(json, "linear"), width);
    width = network.linear.outputs;
  }
  signature.output_size = width;
  if (json.contains("quantization")) {
    network.quantization = choice<Quantization>(json, "quantization",
                                                {{"plain", Quantization::plain},
                                                 {"equalized", Quantization::equalized},
                                                 {"int16", Quantization::int16}});
  }
  return network;
}

}  // namespace

Network parse_network(const char* description, std::span<const rnnx_input> weights) {
  try {
    return parse(Json::parse(description), Weights{weights});
  } catch (const Json::exception& error) {
    fail(RNNX_INVALID_MODEL, "the network's description cannot be read: ", error.what());
  }
}

}  // namespace rnnx
