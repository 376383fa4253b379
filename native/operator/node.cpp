#include "operator/node.hpp"

#include <algorithm>
#include <exception>

#include "bundle/error.hpp"

namespace rnnx::ort {
namespace {

// Less work than this does not repay handing it to another thread.
constexpr size_t kMultipliesPerPiece = 1'000'000;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  malformed("a recurrent node ", parts..., "; export the bundle again");
}

// Returns the place of `value` among the choices.
size_t choose(const char* name, std::string_view value,
              std::initializer_list<std::string_view> choices) {
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end()) refuse("has the ", name, " '", value, "', which rnnx does not know");
  return size_t(found - choices.begin());
}

// Returns the size of an axis of a tensor that must have this rank.
int64_t size_of(const Tensor& tensor, const char* name, size_t rank, size_t axis) {
  if (!tensor.present || tensor.shape.size() != rank) refuse("needs ", name, " of rank ", rank);
  return tensor.shape[axis];
}

// Returns the values of a tensor that must have this shape, or null if it is absent.
template <typename T>
const T* values(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  if (tensor.present && !std::ranges::equal(tensor.shape, shape)) {
    refuse("has ", name, " of the wrong shape");
  }
  return static_cast<const T*>(tensor.data);
}

Cell cell_named(std::string_view name) {
  constexpr Cell kCells[] = {Cell::lstm, Cell::gru, Cell::gru, Cell::tanh, Cell::relu};
  return kCells[choose("cell", name, {"lstm", "gru", "gru-reset-first", "tanh", "relu"})];
}

// Returns ONNX's gates in PyTorch's order: ifgo from iofc, or rzn from zrh.
std::vector<size_t> gate_order(Cell cell) {
  if (cell == Cell::lstm) return {0, 2, 3, 1};
  if (cell == Cell::gru) return {1, 0, 2};
  return {0};
}

std::vector<float> reordered(const float* gates, Cell cell, size_t gate_size) {
  std::vector<float> copy;
  for (const size_t gate : gate_order(cell)) {
    copy.insert(copy.end(), gates + gate * gate_size, gates + (gate + 1) * gate_size);
  }
  return copy;
}

}  // namespace

Pass::~Pass() {
  for (const auto& slot : idle_) delete slot.load();
}

std::unique_ptr<Pass::Workspace> Pass::borrow() const {
  for (auto& slot : idle_) {
    if (Workspace* found = slot.exchange(nullptr)) return std::unique_ptr<Workspace>(found);
  }
  return std::make_unique<Workspace>(model_);
}

void Pass::give_back(std::unique_ptr<Workspace> workspace) const {
  for (auto& slot : idle_) {
    workspace.reset(slot.exchange(workspace.release()));
    if (!workspace) return;
  }
}

// The checked tensors of one run. A stride is the distance between two neighbours on an axis.
struct Node::Run {
  size_t length(size_t row) const { return lengths ? size_t(lengths[row]) : steps; }

  const Inputs& inputs;
  size_t rows = 0, steps = 0, tokens = 0;
  const float* features = nullptr;
  const int64_t* ids = nullptr;
  const int32_t* lengths = nullptr;
  const float* first[2] = {};  // The hidden state, and the cell state.
  float* last[2] = {};
  float* states = nullptr;
  struct {
    size_t time, batch, direction;
  } in{}, out{};
};

Node::Node(const Settings& settings, const cpu::Kernels& kernels, const Inputs& inputs)
    : settings_(settings),
      cell_(cell_named(settings.cell)),
      directions_(
          choose("direction", settings.direction, {"bidirectional", "forward", "reverse"}) ? 1 : 2),
      hidden_(size_of(inputs[kR], "recurrent weights", 3, 2)),
      features_(size_of(inputs[kW], "input weights", 3, 2)) {
  choose("input axes", settings.input_axes, {"tb", "bt"});
  choose("output axes", settings.output_axes,
         {"tb", "bt", "tdb", "tbd", "btd", "bdt", "dtb", "dbt"});
  if (settings.embeds) vocabulary_ = size_of(inputs[kSteps], "an embedding table", 2, 0);
  for (const int64_t size : {hidden_, features_, settings.embeds ? vocabulary_ : 1}) {
    if (size < 1 || size > INT32_MAX) refuse("has weights with an axis of ", size);
  }
  size_of(inputs[kBias], "biases", 2, 0);
  for (int64_t direction = 0; direction < directions_; ++direction) {
    pack(inputs, kernels, size_t(direction));
  }
}

void Node::pack(const Inputs& inputs, const cpu::Kernels& kernels, size_t direction) {
  const int64_t width = std::ssize(gate_order(cell_)) * hidden_;
  const auto gates = size_t(width), hidden = size_t(hidden_), features = size_t(features_);
  const float* w = values<float>(inputs[kW], "input weights", {directions_, width, features_});
  const float* r = values<float>(inputs[kR], "recurrent weights", {directions_, width, hidden_});
  const float* b = values<float>(inputs[kBias], "biases", {directions_, 2 * width});
  multiplies_ = gates * (hidden + (settings_.embeds ? 0 : features));
  const auto input = reordered(w + direction * gates * features, cell_, hidden * features),
             recurrent = reordered(r + direction * gates * hidden, cell_, hidden * hidden),
             input_bias = reordered(b + 2 * direction * gates, cell_, hidden),
             recurrent_bias = reordered(b + (2 * direction + 1) * gates, cell_, hidden);

  Network network;
  network.signature.input_size = features;
  network.signature.output_size = hidden;
  if (settings_.embeds) {
    network.signature.vocabulary = size_t(vocabulary_);
    network.embedding = values<float>(inputs[kSteps], "a table", {vocabulary_, features_});
  }
  Layer& layer = network.layers.emplace_back();
  layer.cell = cell_;
  layer.hidden = layer.width = hidden;
  layer.reverse = direction || settings_.direction == "reverse";
  layer.reset_first = settings_.cell == "gru-reset-first";
  layer.largest_state =
      kLargestFeature;  // The graph may give any first state, and ReLU has no bound.
  layer.directions = {{{input.data(), input_bias.data(), gates, features},
                       {recurrent.data(), recurrent_bias.data(), gates, hidden}}};
  const size_t index = choose("arithmetic", settings_.arithmetic, {"fp32", "int16", "equalized"});
  network.quantization =
      std::array{Quantization::plain, Quantization::int16, Quantization::equalized}[index];
  passes_.push_back(
      std::make_unique<Pass>(network, kernels, std::array{"fp32", "fp16", "int8"}[index]));
}

void Node::read_inputs(Run& run) const {
  const bool embeds = settings_.embeds, batch_first = settings_.input_axes == "bt";
  const Tensor& input = run.inputs[embeds ? kIds : kSteps];
  const int64_t outer = size_of(input, "an input", embeds ? 2 : 3, 0), inner = input.shape[1];
  const int64_t rows = batch_first ? outer : inner, steps = batch_first ? inner : outer;
  if (embeds) {
    run.ids = static_cast<const int64_t*>(input.data);
  } else {
    run.features = values<float>(input, "an input", {outer, inner, features_});
  }
  run.in.time = run.in.batch = embeds ? 1 : size_t(features_);
  (batch_first ? run.in.batch : run.in.time) *= size_t(inner);
  run.first[0] = values<float>(run.inputs[kFirstHidden], "a state", {directions_, rows, hidden_});
  run.first[1] = values<float>(run.inputs[kFirstCell], "a state", {directions_, rows, hidden_});
  run.lengths = values<int32_t>(run.inputs[kLengths], "lengths", {rows});
  run.rows = size_t(rows);
  run.steps = size_t(steps);
  run.tokens = run.lengths ? 0 : run.rows * run.steps;
  for (const int32_t length : std::span(run.lengths, run.lengths ? run.rows : 0)) {
    if (length < 0 || length > steps) {
      malformed("a recurrent layer got the length ", length, " for a row of ", steps, " steps");
    }
    run.tokens += size_t(length);
  }
}

void Node::make_outputs(Run& run, Host& host) const {
  const std::string& axes = settings_.output_axes;
  const auto rows = int64_t(run.rows);
  int64_t shape[4];
  shape[axes.size()] = axes.size() == 2 ? directions_ * hidden_ : hidden_;
  run.out.direction = size_t(hidden_);
  auto stride = size_t(shape[axes.size()]);
  for (size_t i = axes.size(); i--; stride *= size_t(shape[i])) {
    shape[i] = axes[i] == 't' ? int64_t(run.steps) : axes[i] == 'b' ? rows : directions_;
    (axes[i] == 't' ? run.out.time : axes[i] == 'b' ? run.out.batch : run.out.direction) = stride;
  }
  run.states = host.output(kStates, {shape, axes.size() + 1});
  const int64_t state[] = {directions_, rows, hidden_};
  run.last[0] = host.output(kLastHidden, state);
  run.last[1] = host.output(kLastCell, state);
  if (cell_ != Cell::lstm && run.last[1]) refuse("asks for a cell state, which only an LSTM has");
}

void Node::run(const Inputs& inputs, Host& host) const {
  Run run{inputs};
  read_inputs(run);
  make_outputs(run, host);
  if (!run.rows || !(run.steps || run.last[0] || run.last[1])) return;

  // Threads split the directions before the rows, which halves the weights that a core reads.
  const size_t directions = passes_.size();
  const size_t worth = run.tokens * multiplies_ / kMultipliesPerPiece;
  if (settings_.threads == 1 || !worth) {
    for (size_t d = 0; d < directions; ++d) run_rows(run, d, 0, run.rows);
    return;
  }
  const size_t groups = std::clamp(settings_.threads / directions, size_t{1}, worth);
  std::vector<size_t> bounds{0};
  for (size_t row = 0, tokens = 0; row + 1 < run.rows && bounds.size() < groups; ++row) {
    tokens += run.length(row);
    if (tokens * groups >= run.tokens * bounds.size()) bounds.push_back(row + 1);
  }
  bounds.push_back(run.rows);
  std::vector<std::exception_ptr> errors((bounds.size() - 1) * directions);
  auto piece = [&](size_t i) noexcept {
    try {
      run_rows(run, i % directions, bounds[i / directions], bounds[i / directions + 1]);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  };
  host.share(
      errors.size(), [](void* work, size_t i) { (*static_cast<decltype(piece)*>(work))(i); },
      &piece);
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

// As in ONNX Runtime's own nodes, padding is zeros, and so is the last state of an empty row.
void Node::run_rows(const Run& run, size_t direction, size_t first, size_t end) const {
  const Pass& pass = *passes_[direction];
  std::unique_ptr<Pass::Workspace> work = pass.borrow();
  const size_t hidden = size_t(hidden_), parts = cell_ == Cell::lstm ? 2 : 1;
  const bool starts = run.first[0] || run.first[1], ends = run.last[0] || run.last[1];
  const auto own_state = [&](size_t row, size_t part) {
    return work->states.data() + ((row - first) * parts + part) * hidden;
  };
  const auto in_state = [&](size_t row) { return (direction * run.rows + row) * hidden; };
  work->states.resize(starts || ends ? (end - first) * parts * hidden : 0);
  work->ids.resize(run.ids ? (end - first) * run.steps : 0);
  work->rows.clear();

  for (size_t row = first; row < end; ++row) {
    cpu::Sequence sequence{.length = run.length(row)};
    if (run.states) {
      sequence.output = run.states + row * run.out.batch + direction * run.out.direction;
      for (size_t t = sequence.length; t < run.steps; ++t) {
        std::fill_n(sequence.output + t * run.out.time, hidden, 0.0f);
      }
    }
    if (!sequence.length) continue;
    if (run.ids) {
      int32_t* ids = work->ids.data() + (row - first) * run.steps;
      for (size_t t = 0; t < sequence.length; ++t) {
        const int64_t id = run.ids[row * run.in.batch + t * run.in.time];
        if (id < -vocabulary_ || id >= vocabulary_) {
          malformed("the id ", id, " is outside an embedding table of ", vocabulary_, " rows");
        }
        ids[t] = int32_t(id < 0 ? id + vocabulary_ : id);  // Gather counts these from the end.
      }
      sequence.ids = ids;
    } else {
      sequence.features = run.features + row * run.in.batch;
    }
    for (size_t part = 0; starts && part < parts; ++part) {
      run.first[part] ? std::copy_n(run.first[part] + in_state(row), hidden, own_state(row, part))
                      : std::fill_n(own_state(row, part), hidden, 0.0f);
    }
    if (starts) sequence.first_state = own_state(row, 0);
    if (ends) sequence.last_state = own_state(row, 0);
    work->rows.push_back(sequence);
  }

  work->session.run(work->rows, {run.ids ? 1 : run.in.time, run.out.time, 0});

  for (size_t part = 0; part < parts; ++part) {
    for (size_t row = first; run.last[part] && row < end; ++row) {
      float* last = run.last[part] + in_state(row);
      run.length(row) ? std::copy_n(own_state(row, part), hidden, last)
                      : std::fill_n(last, hidden, 0.0f);
    }
  }
  pass.give_back(std::move(work));
}

}  // namespace rnnx::ort
