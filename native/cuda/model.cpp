#include "cuda/model.hpp"

#include <algorithm>

#include "cuda/kernels/arguments.hpp"

namespace rnnx::cuda {
namespace {

using Floats = std::vector<float>;

std::string macro(const char* name, size_t value) { return join(name, "=", value); }

void append(Floats& to, const float* values, size_t count) {
  to.insert(to.end(), values, values + count);
}

Floats transposed(const float* values, size_t rows, size_t columns) {
  Floats out(rows * columns);
  for (size_t i = 0; i < out.size(); ++i) out[i % columns * rows + i / columns] = values[i];
  return out;
}

// Appends a direction's biases in the layout that `advance` in cell.cuh expects.
void append_biases(Floats& to, const Direction& direction, Cell cell, size_t hidden) {
  const size_t added = (cell == Cell::lstm ? 4 : 2) * hidden;
  for (size_t i = 0; i < added; ++i) {
    to.push_back(direction.input.bias[i] + direction.recurrent.bias[i]);
  }
  if (cell == Cell::lstm) return;
  append(to, direction.input.bias + added, hidden);
  append(to, direction.recurrent.bias + added, hidden);
}

}  // namespace

Model::Model(const Network& network, int index, bool use_half)
    : signature(network.signature),
      device(index),
      half(use_half),
      cublas(device.driver_version),
      programs(device),
      append_input(network.append_input),
      tanh(network.tanh) {
  const Device::Current current(device);
  const Owned stream = device.make_stream();
  for (const Layer& layer : network.layers) {
    add_layer(layer, layers.empty() ? nullptr : &layer - 1, stream.get());
  }
  if (network.embedding) place_embedding(network.embedding, stream.get());
  if (const Affine& energy = network.attention; energy.weight) {
    attention = upload({energy.weight, energy.inputs}, stream.get());
  }
  if (const Affine& last = network.linear; last.weight) {
    linear = upload(transposed(last.weight, last.outputs, last.inputs), stream.get());
    linear_bias = upload({last.bias, last.outputs}, stream.get());
  }
  head = programs.kernel("head.cu", {}, "head", kBlockThreads, kBlockThreads / 32 * sizeof(float));

  const auto stepwise = std::ranges::count(layers, false, [](auto& l) { return bool(l.layout); });
  size_t blocks = 1;
  for (const DeviceLayer& layer : layers) {
    if (layer.layout) blocks = std::max(blocks, layer.layout->blocks);
  }
  target = join(stepwise ? "per-step" : "persistent", " kernels",
                !stepwise && blocks > 1 ? join(" in clusters of ", blocks) : "", " on ",
                device.description);
}

void Model::add_layer(const Layer& layer, const Layer* below, Handle stream) {
  // Directions are always stored side by side. To add them, the layer above repeats its weights.
  const size_t repeats = below && below->sum ? below->directions.size() : 1;
  Floats input, recurrent, bias, first(layer.directions.size() * layer.hidden);
  for (size_t d = 0; d < layer.directions.size(); ++d) {
    const Direction& direction = layer.directions[d];
    const Affine& affine = direction.input;
    for (size_t i = 0; i < affine.outputs * repeats; ++i) {
      append(input, affine.weight + i / repeats * affine.inputs, affine.inputs);
    }
    append(recurrent, direction.recurrent.weight, affine.outputs * layer.hidden);
    append_biases(bias, direction, layer.cell, layer.hidden);
    if (direction.state) std::copy_n(direction.state, layer.hidden, &first[d * layer.hidden]);
  }
  DeviceLayer& placed = layers.emplace_back();
  static_cast<LayerShape&>(placed) = layer;
  placed.directions = layer.directions.size();
  placed.gates = layer.cell == Cell::lstm ? 4 : 3;
  placed.depth = layer.directions[0].input.inputs * repeats;
  if (!below && signature.vocabulary)
    input = transposed(input.data(), placed.columns(), placed.depth);
  placed.input = upload(input, stream);
  placed.recurrent = upload(recurrent, stream);
  placed.bias = upload(bias, stream);
  placed.first = upload(first, stream);
  place_recurrence(placed, stream);
}

void Model::place_recurrence(DeviceLayer& layer, Handle stream) {
  std::vector<std::string> macros{macro("RNNX_GATES", layer.gates)};
  if (const std::optional<Layout> layout = fit(device.chip, layer.gates, layer.hidden, half)) {
    macros.insert(macros.end(),
                  {macro("RNNX_HIDDEN", layer.hidden), macro("RNNX_HALF", half),
                   macro("RNNX_BLOCKS", layout->blocks), macro("RNNX_UNITS", layout->units),
                   macro("RNNX_HELD", layout->held)});
    const auto kernel = [&](const char* name) {
      return programs.kernel("persistent.cu", macros, name, layout->threads, layout->shared_bytes);
    };
    layer.tiles = kernel("recur_tiles");
    // A partition of a GPU may have too few neighbouring multiprocessors for even one cluster.
    if (const size_t resident = layer.tiles.resident(unsigned(layout->blocks))) {
      layer.layout = layout;
      layer.clusters = std::max<size_t>(1, resident / layer.directions);
      if (!half) layer.rows = kernel("recur_rows");
      const size_t threads = layer.directions * layout->blocks * layout->threads;
      layer.packed.reserve(device, threads * layout->depth * layer.gates);
      kernel("pack").launch(stream, layout->blocks, layer.directions,
                            PackArguments{layer.recurrent.data(), layer.packed.data()});
      device.call(device.driver.await_stream, stream);
      layer.recurrent = {};
      return;
    }
  }
  layer.step = programs.kernel("stepwise.cu", {macros[0]}, "step", kBlockThreads);
}

void Model::place_embedding(const float* values, Handle stream) {
  DeviceLayer& layer = layers[0];
  const size_t words = signature.vocabulary;
  embedding = upload({values, words * layer.depth}, stream);
  embed = programs.kernel("embed.cu", {}, "embed", kBlockThreads);
  if (words * layer.columns() * sizeof(float) > kTableBudgetBytes) return;
  embed.launch(stream, divide_up(words, kEmbedTokens), 1,
               EmbedArguments{nullptr, embedding.data(), layer.input.data(),
                              table.reserve(device, words * layer.columns()), int(words),
                              int(words), int(layer.depth), int(layer.columns())});
  device.call(device.driver.await_stream, stream);
  layer.input = {};
  if (!append_input) embedding = {};
}

Buffer<float> Model::upload(std::span<const float> values, Handle stream) const {
  Buffer<float> buffer;
  device.call(device.driver.copy, buffer.reserve(device, values.size()), values.data(),
              values.size_bytes(), stream);
  device.call(device.driver.await_stream, stream);
  return buffer;
}

}  // namespace rnnx::cuda
