// Presents a Node to ONNX Runtime, as the custom operator rnnx::Recurrence.
#include <cstdlib>
#include <map>
#include <mutex>

#include "operator/node.hpp"
#include "operator/ort_api.hpp"

namespace rnnx::ort {
namespace {

Tensor tensor_of(Api api, const OrtValue* value) {
  if (!value) return {};
  Tensor tensor{.present = true, .shape = {}};
  int type;  // ONNX Runtime has checked it against the operator's.
  const int64_t* shape;
  size_t rank;
  api.check(api.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  api.check(api.GetTensorData(value, &tensor.data));
  tensor.shape = {shape, rank};
  return tensor;
}

class Context final : public Host {
 public:
  Context(Api api, OrtKernelContext* context, size_t outputs)
      : api_(api), context_(context), outputs_(outputs) {}

  float* output(Output which, std::span<const int64_t> shape) override {
    OrtValue* value = nullptr;
    void* data = nullptr;
    if (which >= outputs_) return nullptr;
    api_.check(api_.KernelContext_GetOutput(context_, which, shape.data(), shape.size(), &value));
    if (value) api_.check(api_.GetTensorMutableData(value, &data));
    return static_cast<float*>(data);
  }

  void share(size_t count, void (*work)(void*, size_t), void* context) override {
    api_.check(api_.KernelContext_ParallelFor(context_, work, count, 0, context));
  }

 private:
  Api api_;
  OrtKernelContext* context_;
  size_t outputs_;
};

// The operator's instance for one node of one session.
class Kernel {
 public:
  Kernel(Api from, const OrtKernelInfo* info) : api(from) {
    api.check(api.KernelInfo_GetInputCount(info, &inputs_));
    api.check(api.KernelInfo_GetOutputCount(info, &outputs_));
    read_settings(info);
    Inputs weights;
    for (const Input input : {kW, kR, kBias, settings_.embeds ? kSteps : kW}) {
      int constant = 0;
      const OrtValue* value = nullptr;
      api.check(api.KernelInfoGetConstantInput_tensor(info, input, &constant, &value));
      if (!constant) return;
      weights[input] = tensor_of(api, value);
    }
    node_ = new Node(settings_, *kernels_, weights);
  }

  ~Kernel() { delete node_.load(); }

  void run(OrtKernelContext* context) {
    Inputs inputs;
    for (size_t i = 0; i < std::min(inputs_, inputs.size()); ++i) {
      const OrtValue* value = nullptr;
      api.check(api.KernelContext_GetInput(context, i, &value));
      inputs[i] = tensor_of(api, value);
    }
    // ONNX Runtime does not show a loop's body the constants outside it, so such a node is packed
    // when it first runs. If two threads do that at once, one of them discards its copy.
    if (!node_) {
      auto packed = std::make_unique<const Node>(settings_, *kernels_, inputs);
      const Node* none = nullptr;
      if (node_.compare_exchange_strong(none, packed.get())) packed.release();
    }
    Context host(api, context, outputs_);
    node_.load()->run(inputs, host);
  }

  const Api api;

 private:
  void read_settings(const OrtKernelInfo* info) {
    const auto attribute = [&](const char* name) {
      char text[64];
      size_t size = sizeof text;
      api.check(api.KernelInfoGetAttribute_string(info, name, text, &size));
      return std::string(text);
    };
    settings_ = {attribute("cell"),       attribute("direction"),   attribute("arithmetic"),
                 attribute("input_axes"), attribute("output_axes"), inputs_ > kIds};

    OrtKeyValuePairs* entries = nullptr;
    api.check(api.KernelInfo_GetConfigEntries(info, &entries));
    const auto release = [&](OrtKeyValuePairs* owned) { api.ReleaseKeyValuePairs(owned); };
    const std::unique_ptr<OrtKeyValuePairs, decltype(release)> owner(entries, release);
    if (const char* threads = api.GetKeyValue(entries, "rnnx.threads")) {
      settings_.threads = std::clamp(std::strtoul(threads, nullptr, 10), 1ul, 1024ul);
    }
    kernels_ = &cpu::choose_kernels(api.GetKeyValue(entries, "rnnx.cpu_isa"));
  }

  size_t inputs_ = 0, outputs_ = 0;
  Settings settings_;
  const cpu::Kernels* kernels_ = nullptr;
  std::atomic<const Node*> node_ = nullptr;
};

// The operator and its domain, for one copy of ONNX Runtime.
struct Operator : CustomOp {
  explicit Operator(Api from) : api(from) {
    using Self = const CustomOp*;
    GetName = [](Self) { return "Recurrence"; };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](Self) { return size_t{kInputs}; };
    GetInputType = [](Self, size_t i) {
      return i == kLengths ? kInt32 : i == kIds ? kInt64 : kFloat;
    };
    GetInputCharacteristic = [](Self, size_t i) { return i <= kBias ? kRequired : kOptional; };
    GetInputMemoryType = [](Self, size_t) { return kDefaultMemory; };
    GetOutputTypeCount = [](Self) { return size_t{kOutputs}; };
    GetOutputType = [](Self, size_t) { return kFloat; };
    GetOutputCharacteristic = [](Self, size_t) { return kOptional; };
    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      const Api own = static_cast<const Operator*>(self)->api;
      return own.guard([&] { *kernel = new Kernel(own, info); });
    };
    KernelComputeV2 = [](void* opaque, OrtKernelContext* context) {
      Kernel& kernel = *static_cast<Kernel*>(opaque);
      return kernel.api.guard([&] { kernel.run(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    api.check(api.CreateCustomOpDomain("rnnx", &domain));
    api.check(api.CustomOpDomain_Add(domain, this));
  }

  const Api api;
  OrtCustomOpDomain* domain = nullptr;
};

// A process may hold several copies of ONNX Runtime. Operators are never freed, since they must
// outlive every session.
const Operator& operator_for(const OrtApi* table) {
  static std::mutex lock;
  static auto& operators = *new std::map<const OrtApi*, Operator>;
  const std::lock_guard guard(lock);
  return operators.try_emplace(table, Api(table)).first->second;
}

}  // namespace
}  // namespace rnnx::ort

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace rnnx::ort;
  const auto table_at = reinterpret_cast<const ApiBase*>(base)->GetApi;
  const OrtApi* table = table_at(kApiVersion);
  if (!table) return Api(table_at(1)).CreateStatus(kFail, "rnnx needs ONNX Runtime 1.24 or later");
  const Api api(table);
  return api.guard([&] { api.check(api.AddCustomOpDomain(options, operator_for(table).domain)); });
}
