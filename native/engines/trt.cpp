// The engine `trt`: a plan from `rnnx build`, on TensorRT.
//
// Execution contexts that are in use together cannot share an optimization profile. A model thus
// has one context per profile, and its sessions take turns on the GPU. They pad and unpad their
// rows outside that lock.
#include <NvInferRuntime.h>

#include <mutex>

#include "cuda/device.hpp"
#include "engines/padding.hpp"

namespace rnnx {
namespace {

namespace nv = nvinfer1;
using Current = cuda::Device::Current;

// Keeps TensorRT's first error message. TensorRT reports causes only to its logger, from any
// thread, and goes on using the first logger that it gets, so there is one for the process.
class Reasons : public nv::ILogger {
 public:
  static Reasons& instance() {
    static Reasons& only = *new Reasons;
    return only;
  }

  void log(Severity severity, const char* message) noexcept override {
    if (severity > Severity::kERROR) return;
    const std::lock_guard guard(lock_);
    if (!*first_) std::snprintf(first_, sizeof first_, "%s", message);
  }

  std::string take() {
    const std::lock_guard guard(lock_);
    const std::string reason = *first_ ? first_ : "it gave no reason";
    *first_ = 0;
    return reason;
  }

 private:
  std::mutex lock_;
  char first_[1024] = "";
};

void require(bool done, const char* action) {
  if (!done) fail(RNNX_INTERNAL, "TensorRT cannot ", action, ": ", Reasons::instance().take());
}

nv::DataType type_of(const Spec& spec) {
  constexpr nv::DataType kTypes[] = {nv::DataType::kFLOAT, nv::DataType::kINT32,
                                     nv::DataType::kINT64, nv::DataType::kBOOL};
  return kTypes[spec.dtype - RNNX_FLOAT32];
}

using Pinned = std::vector<cuda::Buffer<std::byte, true>>;

class TrtEngine : public Engine {
 public:
  // The device is opened first, because TensorRT crashes instead of failing if there is no driver.
  TrtEngine(const Manifest& from, int gpu) : manifest(from), device(gpu) {
    target = join("TensorRT ", getInferLibMajorVersion(), ".", getInferLibMinorVersion(), " on ",
                  device.description);
  }

  ~TrtEngine() override {
    try {
      const Current current(device);
      profiles_.clear();
      plan_.reset();
      runtime_.reset();
    } catch (const std::exception&) {
      // The device is lost, and a destructor cannot report it.
    }
  }

  void load(std::string_view plan) {
    const Current current(device);
    Reasons::instance().take();
    runtime_.reset(nv::createInferRuntime(Reasons::instance()));
    require(runtime_ != nullptr, "start its runtime");
    plan_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    if (!plan_) refuse_plan(Reasons::instance().take());
    check_tensors();
    stream_ = device.make_stream();
    const int64_t workspace = plan_->getDeviceMemorySizeV2();
    workspace_.reserve(device, size_t(workspace));
    for (int32_t index = 0; index < plan_->getNbOptimizationProfiles(); ++index) {
      add_profile(index).setDeviceMemoryV2(workspace_.data(), workspace);
    }
    for (const int64_t length :
         {manifest.pad_to ? manifest.pad_to : manifest.min_length, manifest.max_length}) {
      SubBatch row{1};
      row.steps.fill(length);
      if (!choose(row, {})) refuse_plan(join("no profile takes a row of ", length, " steps"));
    }
    on_device_.resize(manifest.inputs.size() + manifest.outputs.size());
  }

  std::unique_ptr<Session> open_session() const override;
  std::vector<CodePath> paths() const override;

  // Returns the preferred profile if the sub-batch fits it, or else the smallest one that it fits.
  std::optional<size_t> choose(const SubBatch& sub_batch, std::optional<size_t> preferred) const {
    if (preferred && holds(profiles_[*preferred], sub_batch)) return preferred;
    std::optional<size_t> best;
    for (size_t i = 0; i < profiles_.size(); ++i) {
      if (!holds(profiles_[i], sub_batch)) continue;
      if (!best || profiles_[i].volume < profiles_[*best].volume) best = i;
    }
    return best;
  }

  void execute(size_t profile, const SubBatch& sub_batch, const Pinned& inputs,
               std::span<const void*> outputs) const {
    const std::lock_guard guard(turn_);
    const Current current(device);
    try {
      queue(*profiles_[profile].context, sub_batch, inputs, outputs);
    } catch (...) {  // What was queued must end before the buffers are used again.
      device.driver.await_stream.try_call(stream_.get());
      throw;
    }
    device.call(device.driver.await_stream, stream_.get());
  }

  const Manifest& manifest;
  const cuda::Device device;

 private:
  struct Profile {
    std::unique_ptr<nv::IExecutionContext> context;
    std::vector<nv::Dims> least, most;  // For each input.
    double volume = 0;
  };

  [[noreturn]] void refuse_plan(const std::string& cause) const {
    fail(RNNX_INVALID_MODEL, "the plan does not load: ", cause,
         "; make it again from this bundle with `rnnx build`, using ", target);
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.get()); }

  // A tensor of the wrong type or location would corrupt device memory before any check could fail.
  void check_tensors() const {
    const auto all_are = [&](const std::vector<Spec>& specs, nv::TensorIOMode mode) {
      return std::ranges::all_of(specs, [&](const Spec& spec) {
        const char* name = spec.name.c_str();
        return plan_->getTensorIOMode(name) == mode &&
               plan_->getTensorDataType(name) == type_of(spec) &&
               plan_->getTensorLocation(name) == nv::TensorLocation::kDEVICE &&
               plan_->getTensorShape(name).nbDims == int32_t(spec.shape.size());
      });
    };
    if (size_t(plan_->getNbIOTensors()) != manifest.inputs.size() + manifest.outputs.size() ||
        !all_are(manifest.inputs, nv::TensorIOMode::kINPUT) ||
        !all_are(manifest.outputs, nv::TensorIOMode::kOUTPUT)) {
      refuse_plan("its tensors are not this bundle's");
    }
  }

  nv::IExecutionContext& add_profile(int32_t index) {
    Profile& profile = profiles_.emplace_back();
    for (const Spec& spec : manifest.inputs) {
      const char* name = spec.name.c_str();
      profile.least.push_back(plan_->getProfileShape(name, index, nv::OptProfileSelector::kMIN));
      profile.most.push_back(plan_->getProfileShape(name, index, nv::OptProfileSelector::kMAX));
      const int64_t* most = profile.most.back().d;
      if (spec.time_axis)
        profile.volume += double(most[spec.batch_axis]) * double(most[*spec.time_axis]);
    }
    profile.context.reset(
        plan_->createExecutionContext(nv::ExecutionContextAllocationStrategy::kUSER_MANAGED));
    require(profile.context != nullptr, "create a context");
    const bool chosen = profile.context->setOptimizationProfileAsync(index, stream());
    device.call(device.driver.await_stream, stream_.get());  // It may have queued copies.
    require(chosen, "select a profile");
    return *profile.context;
  }

  bool holds(const Profile& profile, const SubBatch& sub_batch) const {
    for (size_t i = 0; i < manifest.inputs.size(); ++i) {
      const Shape shape(manifest.inputs[i], sub_batch);
      for (size_t axis = 0; axis < shape.rank; ++axis) {
        const int64_t size = shape.sizes[axis];
        if (size < profile.least[i].d[axis] || size > profile.most[i].d[axis]) return false;
      }
    }
    return true;
  }

  void queue(nv::IExecutionContext& context, const SubBatch& sub_batch, const Pinned& inputs,
             std::span<const void*> outputs) const {
    const auto place = [&](size_t index, const Spec& spec, const Shape& shape) {
      std::byte* address = on_device_[index].reserve(device, std::max(shape.bytes, size_t{1}));
      require(context.setTensorAddress(spec.name.c_str(), address), "set a tensor's address");
      return address;
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Spec& spec = manifest.inputs[i];
      const Shape shape(spec, sub_batch);
      nv::Dims dims{int32_t(shape.rank), {}};
      std::copy_n(shape.sizes.begin(), shape.rank, dims.d);
      require(context.setInputShape(spec.name.c_str(), dims), "set an input's shape");
      device.call(device.driver.copy, place(i, spec, shape), inputs[i].data(), shape.bytes,
                  stream_.get());
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Spec& spec = manifest.outputs[i];
      const Shape shape(spec, sub_batch);
      const nv::Dims dims = context.getTensorShape(spec.name.c_str());
      shape.require(spec, {dims.d, size_t(std::max(dims.nbDims, 0))});
      place(inputs.size() + i, spec, shape);
    }
    require(context.enqueueV3(stream()), "run the batch");
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (const size_t bytes = Shape(manifest.outputs[i], sub_batch).bytes; bytes && outputs[i]) {
        device.call(device.driver.copy, const_cast<void*>(outputs[i]),
                    on_device_[inputs.size() + i].data(), bytes, stream_.get());
      }
    }
  }

  cuda::Owned stream_;
  cuda::Buffer<std::byte> workspace_;
  std::unique_ptr<nv::IRuntime> runtime_;
  std::unique_ptr<nv::ICudaEngine> plan_;
  std::vector<Profile> profiles_;
  mutable std::mutex turn_;
  mutable std::vector<cuda::Buffer<std::byte>> on_device_;  // The inputs, then the outputs.
};

class TrtSession : public PaddingSession {
 public:
  TrtSession(const TrtEngine& engine, std::optional<size_t> preferred)
      : PaddingSession(engine.manifest),
        engine_(engine),
        preferred_(preferred),
        inputs_(manifest_.inputs.size()),
        outputs_(manifest_.outputs.size()) {}

 private:
  bool accepts(const SubBatch& sub_batch) const override {
    const std::optional<size_t> profile = engine_.choose(sub_batch, preferred_);
    return profile && (!preferred_ || profile == preferred_);
  }

  std::byte* stage(size_t input, size_t bytes) override { return pin(inputs_[input], bytes); }

  void execute(const SubBatch& sub_batch, std::span<const void*> outputs) override {
    const std::optional<size_t> profile = engine_.choose(sub_batch, preferred_);
    if (!profile) {
      fail(RNNX_INVALID_MODEL, "no profile of the plan takes a row of ", sub_batch.steps[0],
           " steps; make it again with `rnnx build`");
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const size_t bytes = Shape(manifest_.outputs[i], sub_batch).bytes;
      outputs[i] = wanted(i) ? pin(outputs_[i], bytes) : nullptr;  // The others stay on the GPU.
    }
    engine_.execute(*profile, sub_batch, inputs_, outputs);
  }

  std::byte* pin(Pinned::value_type& buffer, size_t bytes) const {
    const Current current(engine_.device);
    return buffer.reserve(engine_.device, bytes);
  }

  const TrtEngine& engine_;
  const std::optional<size_t> preferred_;
  Pinned inputs_, outputs_;
};

std::unique_ptr<Session> TrtEngine::open_session() const {
  return std::make_unique<TrtSession>(*this, std::nullopt);
}

// TensorRT picks kernels separately for each profile, so each is a code path.
std::vector<CodePath> TrtEngine::paths() const {
  std::vector<CodePath> all;
  for (size_t i = 0; i < profiles_.size(); ++i)
    all.push_back({std::make_unique<TrtSession>(*this, i)});
  return all;
}

}  // namespace

std::unique_ptr<const Engine> open_trt(const Manifest& manifest, const Bundle&,
                                       const rnnx_options& options) {
  const File plan(options.plan ? options.plan : "");
  if (!plan.exists()) {
    fail(RNNX_INVALID_ARGUMENT, "there is no plan file '", options.plan ? options.plan : "",
         "'; make one with `rnnx build --out`, and give it as options.plan");
  }
  auto engine = std::make_unique<TrtEngine>(manifest, options.device);
  engine->load(plan.read());
  return engine;
}

}  // namespace rnnx
