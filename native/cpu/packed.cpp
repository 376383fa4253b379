#include "cpu/packed.hpp"

#include "bundle/error.hpp"

namespace rnnx::cpu {
namespace {

// Returns the boundaries of a layer's slices. More slices mean fewer weight fetches, but each adds
// a cell's latency to a single row's step.
std::vector<size_t> cut_slices(size_t hidden) {
  const size_t lines = hidden / kLine;
  const size_t count = lines < 4 ? 1 : std::clamp(lines / 4, size_t{2}, size_t{8});
  std::vector<size_t> bounds;
  for (size_t i = 0; i < count; ++i) bounds.push_back(i * lines / count * kLine);
  bounds.push_back(hidden);
  return bounds;
}

// Packs gate weights in the order that Step describes. An LSTM's g gate is doubled, which is exact,
// so that it can share the other gates' exponential.
Matrix pack_gates(const Affine& gates, Cell cell, std::span<const size_t> bounds,
                  const Kernels& kernels, std::optional<Rounding> rounding) {
  const size_t hidden = bounds.back();
  std::vector<float> weight, bias;
  std::vector<size_t> ends;
  weight.reserve(gates.outputs * gates.inputs);
  for (size_t s = 0; s + 1 < bounds.size(); ++s) {
    if (s) ends.push_back(bias.size());
    for (size_t gate = 0; gate < gates.outputs / hidden; ++gate) {
      const float scale = cell == Cell::lstm && gate == 2 ? 2 : 1;
      for (size_t i = gate * hidden + bounds[s]; i < gate * hidden + bounds[s + 1]; ++i) {
        bias.push_back(scale * gates.bias[i]);
        for (const float w : std::span(gates.weight + i * gates.inputs, gates.inputs)) {
          weight.push_back(scale * w);
        }
      }
    }
  }
  return Matrix({weight.data(), bias.data(), gates.outputs, gates.inputs}, kernels, rounding, ends);
}

bool in_integers(const Network& network, std::string_view precision) {
  const bool int16 = network.quantization == Quantization::int16;
  if (int16 && precision == "int8") {
    fail(RNNX_INVALID_MODEL,
         "the network's 'quantization' is 'int16', which int8 cannot use; name 'equalized', or use "
         "fp16");
  }
  return precision == (int16 ? "fp16" : "int8");
}

// Returns some of the gates of a recurrent matrix.
Affine gate_range(const Affine& gates, size_t first, size_t count) {
  const size_t hidden = gates.inputs;
  return {gates.weight + first * hidden * hidden, gates.bias + first * hidden, count * hidden,
          hidden};
}

void fold_table(const Network& network, PackedDirection& direction) {
  constexpr size_t kRows = 96;
  const size_t words = network.signature.vocabulary, stride = direction.input.stride();
  float* table = direction.table.reserve(words * stride);
  const float* rows[kRows];
  for (size_t first = 0; first < words; first += kRows) {
    const size_t count = std::min(kRows, words - first);
    for (size_t i = 0; i < count; ++i) {
      rows[i] = network.embedding + (first + i) * network.signature.input_size;
    }
    direction.input.multiply(rows, count, table + first * stride);
  }
}

}  // namespace

PackedDirection::PackedDirection(const Direction& direction, const LayerShape& layer,
                                 std::span<const size_t> bounds, const Kernels& kernels,
                                 Quantized quantized)
    : input(pack_gates(direction.input, layer.cell, bounds, kernels, quantized.input)),
      recurrent(pack_gates(
          layer.reset_first ? gate_range(direction.recurrent, 0, 2) : direction.recurrent,
          layer.cell, bounds, kernels, quantized.recurrent)) {
  if (layer.reset_first) {
    candidate.emplace(gate_range(direction.recurrent, 2, 1), kernels, quantized.recurrent);
    return;
  }
  Buffer hidden(layer.hidden), room(recurrent.room(1));
  if (direction.state) hidden.assign(direction.state, layer.hidden);
  const float* row = hidden.data();
  float* gates = first_gates.reserve(recurrent.stride());
  for (size_t slice = 0; slice + 1 < bounds.size(); ++slice) {
    recurrent.multiply(slice, {&row, 1, gates, recurrent.stride(), 0, bounds[slice + 1],
                               layer.hidden, false, nullptr, nullptr, room.data()});
  }
}

PackedNetwork::PackedNetwork(const Network& network, const Kernels& kernels,
                             std::string_view precision)
    : activations(in_integers(network, precision) ? kernels.coarse : kernels.exact),
      signature(network.signature),
      append_input(network.append_input) {
  const bool integers = in_integers(network, precision);
  for (const Layer& layer : network.layers) {
    Quantized quantized;
    if (integers) {
      // The sum of two directions' hidden states lies within 2.
      quantized = {Rounding{network.quantization, layers.empty() ? signature.largest : 2},
                   Rounding{network.quantization, layer.largest_state}};
      // Embeddings are projected in fp32, whether at load or at run time.
      if (layers.empty() && network.embedding) quantized.input.reset();
    }
    const auto bounds = integers || layer.reset_first ? std::vector<size_t>{0, layer.hidden}
                                                      : cut_slices(layer.hidden);
    PackedLayer& packed = layers.emplace_back(PackedLayer{layer, bounds, {}});
    for (const Direction& direction : layer.directions) {
      const size_t state = initial_state.size();
      packed.directions.emplace_back(direction, layer, bounds, kernels, quantized).state = state;
      initial_state.resize(state + layer.hidden * (layer.cell == Cell::lstm ? 2 : 1));
      if (direction.state) std::copy_n(direction.state, layer.hidden, &initial_state[state]);
      multiplies_per_token += direction.recurrent.outputs * layer.hidden;
    }
  }
  if (network.embedding) {
    std::vector<PackedDirection>& first = layers[0].directions;
    const size_t table_floats = signature.vocabulary * first[0].input.stride() * first.size();
    const bool fold = table_floats * sizeof(float) <= kTableBudgetBytes;
    if (fold) {
      for (PackedDirection& direction : first) fold_table(network, direction);
    }
    if (!fold || append_input) {
      embedding = network.embedding;
      embedding_owner = network.embedding_owner;
      if (!embedding_owner) {
        const auto copy = std::make_shared<Buffer>();
        copy->assign(embedding, signature.vocabulary * signature.input_size);
        embedding = copy->data();
        embedding_owner = copy;
      }
    }
  }
  if (network.attention.weight) attention.assign(network.attention.weight, layers.back().width);
  tanh = network.tanh;
  if (network.linear.weight) linear.emplace(network.linear, kernels);
}

}  // namespace rnnx::cpu
