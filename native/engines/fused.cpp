#include "engines/fused.hpp"

#include <utility>

#include "cpu/session.hpp"
#include "cuda/session.hpp"
#include "engines/network_manifest.hpp"
#include "engines/streams.hpp"

namespace rnnx {
namespace {

// With pad_to, rows are padded and run this many steps at a time.
constexpr size_t kPaddedSteps = 1 << 16;

// On one thread, a push runs in windows of at most this size, which a session always has room for.
constexpr size_t kWindowRows = 128, kWindowSteps = 1024;

// The positions of the network's tensors in the manifest's inputs and outputs.
struct TensorIndices {
  TensorIndices(const Manifest& manifest, const Signature& signature) : streams(manifest.stream) {
    while (manifest.inputs[input].derived()) ++input;
    for (size_t i = 0; i < manifest.outputs.size(); ++i) {
      (manifest.outputs[i].name == signature.output ? output : attention) = i;
    }
  }

  bool streams;
  size_t input = 0;
  std::optional<size_t> output, attention;
};

template <typename T>
T* at_least(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

// Converts a call into the batch that the kernels take. `Kernels` is cpu::Session or cuda::Session.
template <typename Kernels>
class FusedSession : public Session {
 public:
  FusedSession(const auto& model, const Signature& signature, const TensorIndices& indices)
      : signature_(signature), indices_(indices), kernels_(model) {}

  void run(const Call& call) override {
    Batch batch = bind(call);
    const View& input = call.inputs[indices_.input];
    if (const auto time = size_t(call.manifest.pad_to)) {
      const size_t rows = std::max(kPaddedSteps / time, size_t{1});
      for (size_t first = 0; first < batch.rows; first += rows) {
        run_padded(call, batch, first, std::min(rows, batch.rows - first));
      }
      return;
    }
    if (input.dtype == RNNX_INT64) {
      batch.ids = at_least(ids_, batch.tokens());
      input.copy(0, batch.tokens(), ids_.data(), RNNX_INT32);
    }
    kernels_.run(batch);
  }

 protected:
  Batch bind(const Call& call) const {
    const View& input = call.inputs[indices_.input];
    const auto output = [&](std::optional<size_t> index) {
      return static_cast<float*>(index ? call.outputs[*index] : nullptr);
    };
    return {.rows = call.rows,
            .offsets = call.offsets[0],
            .ids = input.dtype == RNNX_INT32 ? input.as<int32_t>() : nullptr,
            .features = input.dtype == RNNX_FLOAT32 ? input.as<float>() : nullptr,
            .output = output(indices_.output),
            .attention = output(indices_.attention),
            .padded = call.padded};
  }

  // Pads rows to pad_to, runs the padding as real steps, and trims the per-step outputs again.
  void run_padded(const Call& call, const Batch& batch, size_t first, size_t rows) {
    const Spec& spec = call.manifest.inputs[indices_.input];
    const size_t time = size_t(call.manifest.pad_to), steps = rows * time;
    const size_t width = signature_.output_size;
    const bool per_step = signature_.head == Head::steps;
    Batch padded{.rows = rows, .offsets = at_least(offsets_, rows + 1)};
    for (size_t r = 0; r <= rows; ++r) offsets_[r] = int64_t(r * time);
    const auto pad = [&](auto& buffer, rnnx_dtype dtype) {
      fill(at_least(buffer, steps * spec.item), dtype, steps * spec.item, spec.pad_value);
      for (size_t r = 0; r < rows; ++r) {
        call.inputs[indices_.input].copy(batch.start(first + r) * spec.item,
                                         batch.length(first + r) * spec.item,
                                         &buffer[r * time * spec.item], dtype);
      }
      return buffer.data();
    };
    if (spec.vocabulary) padded.ids = pad(ids_, RNNX_INT32);
    if (!spec.vocabulary) padded.features = pad(features_, RNNX_FLOAT32);
    if (batch.output) {
      padded.output = per_step ? at_least(output_, steps * width) : batch.output + first * width;
    }
    if (batch.attention) padded.attention = at_least(attention_, steps);
    kernels_.run(padded);
    const auto cut = [&](const float* from, float* to, size_t item) {
      for (size_t r = 0; to && r < rows; ++r) {
        std::copy_n(from + r * time * item, batch.length(first + r) * item,
                    to + batch.start(first + r) * item);
      }
    };
    if (per_step) cut(padded.output, batch.output, width);
    cut(padded.attention, batch.attention, 1);
  }

  const Signature& signature_;
  const TensorIndices& indices_;
  Kernels kernels_;
  std::vector<int32_t> ids_;
  std::vector<int64_t> offsets_;
  std::vector<float> features_, output_, attention_;
};

class CpuSession : public FusedSession<cpu::Session> {
 public:
  CpuSession(const cpu::Model& model, const Signature& signature, const TensorIndices& indices)
      : FusedSession(model, signature, indices), model_(model) {
    if (!indices.streams) return;
    kernels_.reserve(kWindowRows, kWindowSteps);
    window_.reserve(kWindowRows);
    ids_.resize(signature.vocabulary ? kWindowSteps : 0);
  }

  void push(const Call& call, Streams streams) override {
    // Several threads take the push whole. Either way, nothing allocates once a state has changed.
    const bool whole = model_.threads > 1;
    const size_t most_rows = whole ? call.rows : kWindowRows;
    const size_t most_steps = whole ? SIZE_MAX : kWindowSteps;
    const Batch batch = bind(call);
    for (size_t first = 0; first < batch.rows; first += most_rows) {
      const size_t end = std::min(first + most_rows, batch.rows);
      for (size_t done = 0, live = end - first; live;) {
        const size_t steps = most_steps / live;
        live = run_window(call, batch, streams.first(end), first, done, steps);
        done += steps;
      }
    }
  }

 private:
  // Runs up to `steps` steps after the first `done`, of the rows from `first` on. Returns how many
  // of those rows have more.
  size_t run_window(const Call& call, const Batch& batch, Streams streams, size_t first,
                    size_t done, size_t steps) {
    const View& input = call.inputs[indices_.input];
    const size_t item = call.manifest.inputs[indices_.input].item, width = signature_.output_size;
    const size_t floats = model_.state_size();
    // A stream's state is that of the kernels, and then `started` if there is an initial state.
    const bool flagged = streams[first]->state.size() > floats * sizeof(float);
    int32_t* narrowed = nullptr;
    if (input.dtype == RNNX_INT64) {
      narrowed = model_.threads > 1 ? at_least(ids_, batch.tokens()) : ids_.data();
    }
    size_t unfinished = 0;
    window_.clear();
    for (size_t row = first; row < streams.size(); ++row) {
      if (batch.length(row) <= done) continue;
      const size_t left = batch.length(row) - done, step = batch.start(row) + done;
      float* state = reinterpret_cast<float*>(streams[row]->state.data());
      cpu::Sequence& part = window_.emplace_back();
      part.length = std::min(left, steps);
      unfinished += left > steps;
      if (batch.features) part.features = batch.features + step * item;
      if (batch.ids) part.ids = batch.ids + step;
      if (narrowed) {
        input.copy(step, part.length, narrowed, RNNX_INT32);
        part.ids = std::exchange(narrowed, narrowed + part.length);
      }
      if (batch.output) {
        part.output = batch.output + (signature_.head == Head::steps ? step : row) * width;
      }
      part.first_state = !flagged || state[floats] ? state : nullptr;
      part.last_state = state;
    }
    kernels_.run(window_, {item, width, 0});
    for (size_t i = 0; flagged && i < window_.size(); ++i) window_[i].last_state[floats] = 1;
    return unfinished;
  }

  const cpu::Model& model_;
  std::vector<cpu::Sequence> window_;
};

class CudaSession : public FusedSession<cuda::Session> {
 public:
  using FusedSession::FusedSession;

  void enqueue(const Call& call, void* stream) override {
    const Batch batch = bind(call);
    const Spec& spec = call.manifest.inputs[indices_.input];
    if (call.inputs[indices_.input].dtype == RNNX_INT64) {
      fail(RNNX_INVALID_ARGUMENT, "in a GPU's memory, '", spec.name, "' must be int32");
    }
    for (size_t row = 0; call.manifest.pad_to && row < batch.rows; ++row) {
      if (batch.length(row) == size_t(call.manifest.pad_to)) continue;
      fail(RNNX_INVALID_ARGUMENT, "row ", row, ": in a GPU's memory, rows must come padded to ",
           call.manifest.pad_to, " steps with ", spec.pad_value);
    }
    kernels_.enqueue(batch, stream);
  }

  void wait() override { kernels_.wait(); }
};

template <typename Model, typename ModelSession>
class FusedEngine : public Engine {
 public:
  FusedEngine(const Manifest& manifest, const Network& network, const auto&... settings)
      : signature_(network.signature),
        indices_(manifest, signature_),
        model_(network, settings...) {
    target = model_.target;
  }

  std::unique_ptr<Session> open_session() const override {
    return std::make_unique<ModelSession>(model_, signature_, indices_);
  }

 private:
  const Signature signature_;
  const TensorIndices indices_;
  const Model model_;
};

using CpuEngine = FusedEngine<cpu::Model, CpuSession>;

struct CudaEngine : FusedEngine<cuda::Model, CudaSession> {
  using FusedEngine::FusedEngine;

  std::vector<CodePath> paths() const override {
    std::vector<CodePath> all = Engine::paths();
    all.push_back({open_session(), cuda::kMostUntiledRows + 1});
    return all;
  }
};

}  // namespace

const Network& network_of(const Bundle& bundle) {
  if (bundle.network) return *bundle.network;
  const auto& reasons = bundle.manifest.obstacles;
  const auto why = reasons.find("fused");
  fail(RNNX_UNAVAILABLE, "the fused engines cannot run this bundle",
       why == reasons.end() ? "" : " (" + why->second + ")", "; use ort or trt");
}

std::unique_ptr<const Engine> open_fused(const Manifest& manifest, Network network, bool cuda,
                                         const rnnx_options& options) {
  network.signature.largest = manifest.largest();
  if (manifest.stream) require_same_states(manifest, network);
  if (cuda) {
    return std::make_unique<CudaEngine>(manifest, network, options.device,
                                        manifest.precision == "fp16");
  }
  return std::make_unique<CpuEngine>(manifest, network, cpu::choose_kernels(options.cpu_isa),
                                     manifest.precision, size_t(options.threads));
}

std::unique_ptr<const Engine> open_cpu(const Manifest& manifest, const Bundle& bundle,
                                       const rnnx_options& options) {
  return open_fused(manifest, network_of(bundle), false, options);
}

std::unique_ptr<const Engine> open_cuda(const Manifest& manifest, const Bundle& bundle,
                                        const rnnx_options& options) {
  return open_fused(manifest, network_of(bundle), true, options);
}

}  // namespace rnnx
