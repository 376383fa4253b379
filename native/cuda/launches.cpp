#include "cuda/launches.hpp"

namespace rnnx::cuda {

Launches::Launches(const Model& model) : model_(model) {
  // A cuBLAS handle has a workspace of its own, so one is created only if it is needed.
  if (model.layers.size() > 1 || !model.layers[0].layout || !model.signature.vocabulary) {
    blas_.emplace(model.device, model.cublas, model.half);
  }
}

void Launches::queue(const Work& work) {
  reserve(work.batch);
  if (blas_) blas_->use(work.stream);
  const int* next_tile = reinterpret_cast<const int*>(work.device_rows + work.batch.rows);
  for (const DeviceLayer& layer : model_.layers) {
    const bool folded = &layer == &model_.layers[0] && model_.table.data();
    if (!folded) project(work, layer);
    const LayerArguments arguments{.rows = work.device_rows,
                                   .ids = folded ? work.batch.ids : nullptr,
                                   .gates = folded ? model_.table.data() : gates_.data(),
                                   .bias = layer.bias.data(),
                                   .first = layer.first.data(),
                                   .states = states_.data(),
                                   .count = int(work.batch.rows),
                                   .vocabulary = int(model_.signature.vocabulary),
                                   .directions = int(layer.directions),
                                   .hidden = int(layer.hidden)};
    layer.layout ? recur(work, layer, arguments, next_tile) : step_through(work, layer, arguments);
  }
  finish(work);
}

// Reserves every buffer before the first launch, because growing a buffer frees it.
void Launches::reserve(const Batch& batch) {
  const Device& device = model_.device;
  for (const DeviceLayer& layer : model_.layers) {
    const size_t units = layer.directions * layer.hidden;
    if (layer.input.data()) gates_.reserve(device, batch.extent() * layer.columns());
    states_.reserve(device, batch.extent() * units);
    if (layer.layout) continue;
    products_.reserve(device, batch.rows * layer.columns());
    h_.reserve(device, batch.rows * units);
    c_.reserve(device, batch.rows * units);
  }
  const Head head = model_.signature.head;
  if (head != Head::steps) pooled_.reserve(device, batch.rows * model_.layers.back().width);
  if (head == Head::attention && !batch.attention) alpha_.reserve(device, batch.extent());
}

void Launches::project(const Work& work, const DeviceLayer& layer) {
  const Batch& batch = work.batch;
  const bool first = &layer == &model_.layers[0];
  if (first && batch.ids) {
    model_.embed.launch(
        work.stream, divide_up(batch.extent(), kEmbedTokens), 1,
        EmbedArguments{batch.ids, model_.embedding.data(), layer.input.data(), gates_.data(),
                       int(batch.extent()), int(model_.signature.vocabulary), int(layer.depth),
                       int(layer.columns())});
  } else {
    blas_->multiply({first ? batch.features : states_.data(), layer.input.data(), gates_.data(),
                     batch.extent(), layer.columns(), layer.depth});
  }
}

// Moves `next_tile` past this layer's part of the schedule.
void Launches::recur(const Work& work, const DeviceLayer& layer, const LayerArguments& arguments,
                     const int*& next_tile) {
  const Tiling tiling(model_, layer, work.batch.rows);
  (tiling.rows == 1 ? layer.rows : layer.tiles)
      .launch(work.stream, tiling.clusters * layer.layout->blocks, layer.directions,
              PersistentArguments{arguments, layer.packed.data(), next_tile});
  next_tile += tiling.tiles;
}

void Launches::step_through(const Work& work, const DeviceLayer& layer,
                            const LayerArguments& arguments) {
  size_t live = work.batch.rows;
  for (int step = -1; step < work.rows[0].length; ++step) {
    while (work.rows[live - 1].length <= step) --live;
    if (step >= 0) {
      blas_->multiply({h_.data(), layer.recurrent.data(), products_.data(), live,
                       layer.gates * layer.hidden, layer.hidden, layer.directions,
                       work.batch.rows});
    }
    layer.step.launch(
        work.stream, divide_up(live * layer.hidden, kBlockThreads), layer.directions,
        StepArguments{arguments, products_.data(), h_.data(), c_.data(), step, int(live)});
  }
}

void Launches::finish(const Work& work) {
  constexpr size_t kBlocksPerMultiprocessor = 16;
  const Batch& batch = work.batch;
  const Signature& signature = model_.signature;
  const DeviceLayer& last = model_.layers.back();
  size_t slices = 1;
  if (signature.head == Head::steps) {
    const size_t room = kBlocksPerMultiprocessor * size_t(model_.device.chip.multiprocessors);
    const size_t values = size_t(work.rows[0].length) * signature.output_size;
    slices = std::min(divide_up(room, batch.rows), divide_up(values, kBlockThreads));
  }
  model_.head.launch(work.stream, batch.rows, slices,
                     HeadArguments{.rows = work.device_rows,
                                   .ids = batch.ids,
                                   .embedding = model_.embedding.data(),
                                   .features = batch.features,
                                   .states = states_.data(),
                                   .attention = model_.attention.data(),
                                   .weight = model_.linear.data(),
                                   .bias = model_.linear_bias.data(),
                                   .alpha = batch.attention ? batch.attention : alpha_.data(),
                                   .pooled = pooled_.data(),
                                   .output = batch.output,
                                   .faults = work.faults,
                                   .largest = signature.largest,
                                   .vocabulary = int(signature.vocabulary),
                                   .input_size = int(signature.input_size),
                                   .hidden = int(last.hidden),
                                   .directions = int(last.directions),
                                   .sum = last.sum && last.directions == 2,
                                   .width = int(last.width),
                                   .appended = model_.append_input ? int(signature.input_size) : 0,
                                   .outputs = int(signature.output_size),
                                   .tanh_states = model_.tanh.states,
                                   .tanh_pooled = model_.tanh.pooled,
                                   .padded = int(batch.padded)});
}

}  // namespace rnnx::cuda
