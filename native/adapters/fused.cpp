#include "adapters/fused.hpp"

#include "cpu/session.hpp"
#include "cuda/model.hpp"

namespace rnnx::adapters {
namespace {

// Up to this many, a GPU may give rows a cluster each, and so another kernel.
constexpr size_t kMostLoneRows = 32;
// With pad_to, rows are padded and run this many steps at a time.
constexpr size_t kPaddedSteps = 1 << 16;

// Where the network's tensors stand in the manifest.
struct Places {
  Places(const Manifest& manifest, const Signature& signature) {
    while (manifest.inputs[input].derived()) ++input;
    for (size_t i = 0; i < manifest.outputs.size(); ++i) {
      (manifest.outputs[i].name == signature.output ? output : attention) = i;
    }
  }

  size_t input = 0;
  std::optional<size_t> output, attention;
};

template <typename T>
T* room(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

class FusedRunner : public Runner {
 public:
  FusedRunner(const Engine& engine, const Places& places)
      : signature_(engine.signature), places_(places), session_(engine.open_session()) {}

  void run(const Call& call) override {
    Batch batch = bind(call);
    const View& input = call.inputs[places_.input];
    if (const auto time = size_t(call.manifest.pad_to)) {
      const size_t rows = std::max(kPaddedSteps / time, size_t{1});
      for (size_t first = 0; first < batch.rows; first += rows) {
        run_padded(call, batch, first, std::min(rows, batch.rows - first));
      }
      return;
    }
    if (input.dtype == RNNX_INT64) {
      batch.ids = room(ids_, batch.tokens());
      input.copy(0, batch.tokens(), ids_.data(), RNNX_INT32);
    }
    session_->run(batch);
  }

  void enqueue(const Call& call, void* stream) override {
    const Batch batch = bind(call);
    const Spec& spec = call.manifest.inputs[places_.input];
    if (call.inputs[places_.input].dtype == RNNX_INT64) {
      fail(RNNX_INVALID_ARGUMENT, "in a GPU's memory, '", spec.name, "' must be int32");
    }
    for (size_t row = 0; call.manifest.pad_to && row < batch.rows; ++row) {
      if (batch.length(row) == size_t(call.manifest.pad_to)) continue;
      fail(RNNX_INVALID_ARGUMENT, "row ", row, ": in a GPU's memory, rows must come padded to ",
           call.manifest.pad_to, " steps with ", spec.pad_value);
    }
    session_->enqueue(batch, stream);
  }

  void wait() override { session_->wait(); }

 private:
  Batch bind(const Call& call) const {
    const View& input = call.inputs[places_.input];
    const auto output = [&](std::optional<size_t> place) {
      return static_cast<float*>(place ? call.outputs[*place] : nullptr);
    };
    return {.rows = call.rows,
            .offsets = call.offsets[0],
            .ids = input.dtype == RNNX_INT32 ? input.as<int32_t>() : nullptr,
            .features = input.dtype == RNNX_FLOAT32 ? input.as<float>() : nullptr,
            .output = output(places_.output),
            .attention = output(places_.attention),
            .padded = call.padded};
  }

  // The model takes the padding for real steps, and per-step outputs are cut back.
  void run_padded(const Call& call, const Batch& given, size_t first, size_t rows) {
    const Spec& spec = call.manifest.inputs[places_.input];
    const size_t time = size_t(call.manifest.pad_to), steps = rows * time;
    const size_t width = signature_.output_size;
    const bool per_step = signature_.head == Head::steps;
    Batch whole{.rows = rows, .offsets = room(offsets_, rows + 1)};
    for (size_t r = 0; r <= rows; ++r) offsets_[r] = int64_t(r * time);
    const auto pad = [&](auto& buffer, rnnx_dtype dtype) {
      fill(room(buffer, steps * spec.item), dtype, steps * spec.item, spec.pad_value);
      for (size_t r = 0; r < rows; ++r) {
        call.inputs[places_.input].copy(given.start(first + r) * spec.item,
                                        given.length(first + r) * spec.item,
                                        &buffer[r * time * spec.item], dtype);
      }
      return buffer.data();
    };
    if (spec.vocabulary) whole.ids = pad(ids_, RNNX_INT32);
    if (!spec.vocabulary) whole.features = pad(features_, RNNX_FLOAT32);
    if (given.output) {
      whole.output = per_step ? room(output_, steps * width) : given.output + first * width;
    }
    if (given.attention) whole.attention = room(attention_, steps);
    session_->run(whole);
    const auto cut = [&](const float* from, float* to, size_t item) {
      for (size_t r = 0; to && r < rows; ++r) {
        std::copy_n(from + r * time * item, given.length(first + r) * item,
                    to + given.start(first + r) * item);
      }
    };
    if (per_step) cut(whole.output, given.output, width);
    cut(whole.attention, given.attention, 1);
  }

  const Signature& signature_;
  const Places& places_;
  const std::unique_ptr<Session> session_;
  std::vector<int32_t> ids_;
  std::vector<int64_t> offsets_;
  std::vector<float> features_, output_, attention_;
};

class Fused : public Adapter {
 public:
  Fused(const Manifest& manifest, const Network& network, bool cuda, const rnnx_options& options)
      : places_(manifest, network.signature), cuda_(cuda) {
    if (cuda) {
      engine_ =
          std::make_unique<cuda::Model>(network, options.device, manifest.precision == "fp16");
    } else {
      engine_ = std::make_unique<cpu::Model>(network, cpu::choose_kernels(options.cpu_isa),
                                             manifest.precision == "int8", size_t(options.threads));
    }
    target = engine_->target;
  }

  std::unique_ptr<Runner> runner() const override {
    return std::make_unique<FusedRunner>(*engine_, places_);
  }

  std::vector<Path> paths() const override {
    std::vector<Path> all = Adapter::paths();
    if (cuda_) all.push_back({runner(), kMostLoneRows + 1});
    return all;
  }

 private:
  const Places places_;
  const bool cuda_;
  std::unique_ptr<const Engine> engine_;
};

const Network& network_of(const Bundle& bundle) {
  if (bundle.network) return *bundle.network;
  const auto& obstacles = bundle.manifest.obstacles;
  const auto why = obstacles.find("fused");
  fail(RNNX_UNAVAILABLE, "the fused engines cannot run this bundle",
       why == obstacles.end() ? "" : " (" + why->second + ")", "; use ort or trt");
}

Spec spec_of(const std::string& name, bool per_step, size_t width) {
  Spec spec;
  spec.name = name;
  spec.role = per_step ? Role::step : Role::row;
  spec.shape.assign(per_step ? 2 : 1, 0);
  if (per_step) spec.time_axis = 1;
  if (width) spec.shape.push_back(int64_t(spec.item = width));
  return spec;
}

}  // namespace

Manifest manifest_of(const Signature& signature) {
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
  return manifest;
}

std::unique_ptr<const Adapter> open_fused(const Manifest& manifest, Network network, bool cuda,
                                          const rnnx_options& options) {
  network.signature.largest = manifest.largest();
  return std::make_unique<Fused>(manifest, network, cuda, options);
}

std::unique_ptr<const Adapter> open_cpu(const Manifest& manifest, const Bundle& bundle,
                                        const rnnx_options& options) {
  return open_fused(manifest, network_of(bundle), false, options);
}

std::unique_ptr<const Adapter> open_cuda(const Manifest& manifest, const Bundle& bundle,
                                         const rnnx_options& options) {
  return open_fused(manifest, network_of(bundle), true, options);
}

}  // namespace rnnx::adapters
