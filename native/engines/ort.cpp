// The engine `ort`: ONNX Runtime on the CPU.
#define ORT_API_MANUAL_INIT  // Otherwise an outdated ONNX Runtime prints while rnnx loads.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <cstdlib>

#include "engines/padding.hpp"
#include "operator/ort_api.hpp"

namespace rnnx {
namespace {

// Larger sub-batches only add padding and overflow the cache. Short rows may still fill
// kLeastTokens, or the cost of each run would dominate.
constexpr size_t kMostRows = 32, kLeastTokens = 512, kMostTokens = 8192;

ONNXTensorElementDataType type_of(const Spec& spec) {
  constexpr ONNXTensorElementDataType kTypes[] = {
      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL};
  return kTypes[spec.dtype - RNNX_FLOAT32];
}

std::vector<const char*> names_of(const std::vector<Spec>& specs) {
  std::vector<const char*> names;
  for (const Spec& spec : specs) names.push_back(spec.name.c_str());
  return names;
}

// ONNX Runtime's Linux builds report usage over the network unless this is set before they start.
// It is set as rnnx loads, because later the host may have threads that read the environment.
[[maybe_unused]] const int kQuiet = setenv("ORT_DISABLE_TELEMETRY", "1", /* overwrite */ 0);

// Returns ONNX Runtime's environment, which the whole process shares. Its log is discarded, because
// errors also arrive as exceptions.
Ort::Env start() {
  const char* version = OrtGetApiBase()->GetVersionString();
  int major = 0, minor = 0;
  if (std::sscanf(version, "%d.%d", &major, &minor) == 2 && major == 1 && minor < ORT_API_VERSION) {
    fail(RNNX_UNAVAILABLE, "ONNX Runtime ", version, " is older than the headers that rnnx was ",
         "built with; upgrade it to 1.", ORT_API_VERSION);
  }
  [[maybe_unused]] static const bool ready = (Ort::InitApi(), true);
  const auto discard = [](void*, OrtLoggingLevel, const char*, const char*, const char*,
                          const char*) noexcept {};
  return Ort::Env(ORT_LOGGING_LEVEL_FATAL, "rnnx", discard, nullptr);
}

class OrtSession : public PaddingSession {
 public:
  // `unmasked` is null, or else runs the sub-batches that have no padding, without the last input.
  OrtSession(const Manifest& manifest, Ort::Session& session, Ort::Session& unmasked)
      : PaddingSession(manifest),
        session_(session),
        unmasked_(unmasked),
        staged_(manifest.inputs.size()) {}

 private:
  bool accepts(const SubBatch& sub_batch) const override {
    const size_t steps = std::max(size_t(std::ranges::max(sub_batch.steps)), size_t{1});
    return sub_batch.rows * steps <= (sub_batch.rows <= kMostRows ? kMostTokens : kLeastTokens);
  }

  std::byte* stage(size_t input, size_t bytes) override {
    if (staged_[input].size() < bytes) staged_[input].resize(bytes);
    return staged_[input].data();
  }

  void execute(const SubBatch& sub_batch, std::span<const void*> outputs) override try {
    inputs_.clear();
    for (size_t i = 0; i < staged_.size(); ++i) {
      const Spec& spec = manifest_.inputs[i];
      const Shape shape(spec, sub_batch);
      inputs_.push_back(Ort::Value::CreateTensor(host_, staged_[i].data(), shape.bytes,
                                                 shape.sizes.data(), shape.rank, type_of(spec)));
    }
    outputs_.clear();
    output_names_.clear();
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!wanted(i)) continue;
      outputs_.emplace_back(nullptr);
      output_names_.push_back(manifest_.outputs[i].name.c_str());
    }
    if (outputs_.empty()) return;
    const bool plain = unmasked_ && !sub_batch.padded;
    (plain ? unmasked_ : session_)
        .Run(Ort::RunOptions(nullptr), input_names_.data(), inputs_.data(), inputs_.size() - plain,
             output_names_.data(), outputs_.data(), outputs_.size());
    for (size_t i = 0, fetched = 0; i < outputs.size(); ++i) {
      if (!wanted(i)) continue;
      const Spec& spec = manifest_.outputs[i];
      const Ort::Value& output = outputs_[fetched++];
      const auto found = output.GetTensorTypeAndShapeInfo();
      if (found.GetElementType() != type_of(spec)) {
        fail(RNNX_INTERNAL, "the graph's ", spec.name, " is not ", name_of(spec.dtype),
             "; export the bundle again");
      }
      Shape(spec, sub_batch).require(spec, found.GetShape());
      outputs[i] = output.GetTensorRawData();
    }
  } catch (const Ort::Exception& error) {
    fail(RNNX_INTERNAL, "ONNX Runtime failed: ", error.what());
  }

  Ort::Session &session_, &unmasked_;
  const Ort::MemoryInfo host_ = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const std::vector<const char*> input_names_ = names_of(manifest_.inputs);
  std::vector<const char*> output_names_;
  std::vector<std::vector<std::byte>> staged_;
  std::vector<Ort::Value> inputs_, outputs_;
};

class OrtEngine : public Engine {
 public:
  OrtEngine(const Manifest& manifest, const Bundle& bundle, const rnnx_options& options)
      : manifest_(manifest) {
    target = "ONNX Runtime " + Ort::GetVersionString();
    if (manifest.kernels) {
      try {
        open_with_kernels(bundle, options);
        return;
      } catch (const Ort::Exception& error) {
        warning = join("rnnx's kernels do not load, so the plain graph runs: ", error.what());
      }
    }
    session_ = open(*bundle.graph(kGraph, manifest), settings(options));
  }

  std::unique_ptr<Session> open_session() const override {
    return std::make_unique<OrtSession>(manifest_, session_, unmasked_);
  }

 private:
  static Ort::SessionOptions settings(const rnnx_options& options) {
    Ort::SessionOptions made;
    made.SetIntraOpNumThreads(options.threads);
    made.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
    return made;
  }

  Ort::Session open(std::string_view graph, const Ort::SessionOptions& chosen) const {
    return Ort::Session(environment_, graph.data(), graph.size(), chosen);
  }

  void open_with_kernels(const Bundle& bundle, const rnnx_options& options) {
    Ort::SessionOptions chosen = settings(options);
    Ort::ThrowOnError(RegisterCustomOps(chosen, OrtGetApiBase()));
    chosen.AddConfigEntry("rnnx.threads", std::to_string(options.threads).c_str());
    if (options.cpu_isa) chosen.AddConfigEntry("rnnx.cpu_isa", options.cpu_isa);
    session_ = open(*bundle.graph(kKernelGraph, manifest_), chosen);
    if (manifest_.kernels->lengths && !manifest_.kernels->layers) {
      // The kernel graph then only adds masks, and rows of one length run faster without them.
      unmasked_ = open(*bundle.graph(kGraph, manifest_), settings(options));
    }
    target += " with rnnx's kernels";
    if (!manifest_.kernels->lengths) return;
    manifest_.ignores_padding = true;
    manifest_.inputs.push_back({kKernelLengths, Role::lengths, RNNX_INT32, {0}, 0, {}});
  }

  Manifest manifest_;  // It describes the graph that runs, which may take lengths as well.
  const Ort::Env environment_ = start();
  mutable Ort::Session session_{nullptr}, unmasked_{nullptr};  // Run is thread-safe.
};

}  // namespace

std::unique_ptr<const Engine> open_ort(const Manifest& manifest, const Bundle& bundle,
                                       const rnnx_options& options) try {
  return std::make_unique<OrtEngine>(manifest, bundle, options);
} catch (const Ort::Exception& error) {
  fail(RNNX_INTERNAL, "ONNX Runtime cannot load the graph: ", error.what());
}

}  // namespace rnnx
