// Emulates the part of the CUDA driver that rnnx uses, defined against NVIDIA's own cuda.h.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "grid.hpp"
#include "machine.hpp"

using namespace emulator;

struct CUevent_st {
  CUstream stream = nullptr;  // This is set until the stream's work is done.
};

struct CUfunc_st {
  const Kernel* kernel;
  CUcontext context;
  int most_shared_bytes = 48 * 1024;
};

struct CUmod_st {
  void* library;
  std::deque<CUfunc_st> functions;
};

namespace {

constexpr int kMultiprocessors = 8;
constexpr Kernel kIdle{[](const void*) {}, 1, 1024, 1};

// The first GPUs have real chips' limits. The next two are so small that even small layers need
// clusters or the per-step path.
CUctx_st gpus[] = {{90, 65536, 227 * 1024, true},  {75, 65536, 64 * 1024, false},
                   {80, 65536, 163 * 1024, false}, {89, 65536, 99 * 1024, false},
                   {120, 65536, 99 * 1024, true},  {90, 9216, 16 * 1024, true},
                   {75, 1024, 1024, false},        {70, 65536, 96 * 1024, false}};

thread_local CUcontext contexts[8];
thread_local size_t depth;

enum Kind { kPlain, kInContext, kCleanUp };

template <typename Body>
CUresult call(Kind kind, Body body) {
  const std::lock_guard guard(machine.lock);
  require(kind == kPlain || depth, "no context is current");
  if (kind != kCleanUp && fails_now()) return CUDA_ERROR_OUT_OF_MEMORY;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return CUDA_SUCCESS;
  } else {
    return body();
  }
}

void* allocate(size_t bytes, CUcontext context) {
  void* address = nullptr;
  require(bytes && !posix_memalign(&address, 256, bytes), "an empty or vast allocation");
  machine.memory[static_cast<char*>(address)] = {bytes, context};
  return std::memset(address, 0xff, bytes);
}

void deallocate(void* address, CUcontext context) {
  drain_all();
  const auto found = machine.memory.find(static_cast<char*>(address));
  require(found != machine.memory.end() && found->second.context == context, "a wrong free");
  machine.memory.erase(found);
  std::free(address);
}

}  // namespace

CUcontext emulator::current_context() {
  require(depth, "no context is current");
  return contexts[depth - 1];
}

// cuda.bindings looks up all other functions through this one.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  Dl_info self;
  dladdr(gpus, &self);
  void* library = dlopen(self.dli_fname, RTLD_NOW);
  *function = dlsym(library, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(library, name);
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_INVALID_IMAGE ? "CUDA_ERROR_INVALID_IMAGE" : "an emulated error";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  return call(kPlain, [&] { *version = CUDA_VERSION; });
}

CUresult cuDeviceGetCount(int* count) {
  return call(kPlain, [&] { *count = std::size(gpus); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return call(kPlain, [&] { *device = index; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return call(kPlain, [&] { std::snprintf(name, size_t(size), "emulated test double"); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUctx_st& gpu = gpus[device];
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kMultiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, gpu.registers},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu.shared_bytes},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, gpu.clusters}};
  return call(kPlain, [&] { *value = values.at(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(kPlain, [&] { *context = &gpus[device], ++machine.objects; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  const std::lock_guard guard(machine.lock);
  --machine.objects;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  require(depth < std::size(contexts), "a context was pushed and not popped");
  contexts[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call(kCleanUp, [&] { *context = contexts[--depth]; });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return call(kInContext, [&] { *address = CUdeviceptr(allocate(bytes, current_context())); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(kCleanUp, [&] { deallocate(reinterpret_cast<void*>(address), current_context()); });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call(kInContext, [&] {
    *free = *total = size_t{1} << 34;
    for (const auto& [_, allocation] : machine.memory) {
      if (allocation.context == current_context()) *free -= allocation.bytes;
    }
  });
}

CUresult cuMemAllocHost(void** address, size_t bytes) {
  return call(kInContext, [&] { *address = allocate(bytes, nullptr); });
}

CUresult cuMemFreeHost(void* address) {
  return call(kCleanUp, [&] { deallocate(address, nullptr); });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(kInContext, [&] {
    require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, "an unknown attribute");
    *static_cast<CUdeviceptr*>(value) = address;
    const bool known = allocation_of(reinterpret_cast<void*>(address), 1);
    return known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return call(kInContext, [&] {
    char *to = reinterpret_cast<char*>(target), *from = reinterpret_cast<char*>(source);
    const bool from_known = allocation_of(from, bytes), to_known = allocation_of(to, bytes);
    require(from_known || to_known, "a copy from host memory to host memory");
    // Pageable memory is read before the call returns.
    const std::string staged(from, from_known ? 0 : bytes);
    stream_of(stream)->work.push_back(
        [=] { std::memcpy(to, from_known ? from : staged.data(), bytes); });
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr source, size_t bytes) {
  return call(kInContext, [&] {
    const void* from = reinterpret_cast<void*>(source);
    require(allocation_of(from, bytes), "not device memory");
    std::memcpy(to, from, bytes);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  require(flags == CU_STREAM_NON_BLOCKING, "a stream that waits for the default one");
  return call(kInContext,
              [&] { machine.streams.insert(*stream = new CUstream_st), ++machine.objects; });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(kCleanUp, [&] {
    drain(stream_of(stream));
    machine.streams.erase(stream);
    --machine.objects;
    delete stream;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(kInContext, [&] { drain(stream_of(stream)); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return call(kInContext, [&] { stream_of(stream)->work.push_back([=] { function(argument); }); });
}

CUresult cuCtxSynchronize() {
  return call(kInContext, [] { drain_all(); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return call(kInContext, [&] { *event = new CUevent_st, ++machine.objects; });
}

CUresult cuEventDestroy(CUevent event) {
  return call(kCleanUp, [&] {
    if (event->stream) drain(event->stream);
    delete event;
    --machine.objects;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(kInContext, [&] {
    event->stream = stream_of(stream);
    event->stream->work.push_back([event] { event->stream = nullptr; });
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(kInContext, [&] {
    if (event->stream) drain(event->stream);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call(kInContext, [&] {
    require(!start->stream && !end->stream, "a clock was read before a synchronize");
    *milliseconds = 0;
  });
}

// An image is what nvrtc.cpp made: its size, then a library for the host. A real cubin loads too,
// so that the real NVRTC can be tried, but its kernels do nothing.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(kInContext, [&] {
    const char* bytes = static_cast<const char*>(image);
    if (!std::strncmp(bytes, "\177ELF", 4)) {
      *module = new CUmod_st{nullptr, {}};
      ++machine.objects;
      return CUDA_SUCCESS;
    }
    char* library = nullptr;
    const size_t size = std::strtoul(bytes, &library, 10);
    if (!size) return CUDA_ERROR_INVALID_IMAGE;
    static auto& loaded = *new std::map<std::string, void*>;
    void*& handle = loaded[std::string(library, size)];
    if (!handle) {
      // It stays open, so that its path is unique.
      const int file = memfd_create("kernels", MFD_CLOEXEC);
      require(write(file, library, size) == ssize_t(size), "cannot write a module");
      handle = dlopen(("/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file)).c_str(),
                      RTLD_NOW);
      if (!handle) require(false, dlerror());
      *static_cast<const Hardware**>(dlsym(handle, "hardware")) = &kHardware;
    }
    *module = new CUmod_st{handle, {}};
    ++machine.objects;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return call(kCleanUp, [&] { drain_all(), delete module, --machine.objects; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call(kInContext, [&] {
    const std::string symbol = name + std::string("_kernel");
    const void* kernel = module->library ? dlsym(module->library, symbol.c_str()) : &kIdle;
    require(kernel, "no such kernel");
    *function = &module->functions.emplace_back(
        CUfunc_st{static_cast<const Kernel*>(kernel), current_context()});
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call(kInContext, [&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "an unknown attribute");
    require(value <= function->context->shared_bytes, "more shared memory than the GPU has");
    function->most_shared_bytes = value;
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int,
                                                     size_t shared_bytes) {
  return call(kInContext, [&] { *blocks = shared_bytes <= size_t(function->most_shared_bytes); });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  return call(kInContext, [&] {
    const CUlaunchAttribute& attribute = config->attrs[0];
    const unsigned size = attribute.value.clusterDim.x;
    require(config->numAttrs == 1 && attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
                (function->kernel == &kIdle || function->kernel->cluster == size) &&
                config->gridDimX % size == 0 &&
                config->sharedMemBytes <= unsigned(function->most_shared_bytes),
            "a configuration that is not the kernel's");
    *clusters = kMultiprocessors / int(size);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** parameters, void** extra) {
  return call(kInContext, [&] {
    const Kernel& kernel = *function->kernel;
    require(function->context == current_context(), "another GPU's kernel");
    require(x && y && y < 65536 && z == 1 && block_y == 1 && block_z == 1 && !extra, "a bad grid");
    require(threads && threads % 32 == 0 && threads <= std::min(kernel.most_threads, 1024u),
            "a bad block");
    require(x % kernel.cluster == 0 && kernel.cluster <= (function->context->clusters ? 8u : 1u),
            "a bad cluster");
    require(shared_bytes <= unsigned(function->most_shared_bytes), "too much shared memory");
    const char* first = static_cast<const char*>(parameters[0]);
    const std::vector<char> arguments(first, first + kernel.argument_bytes);
    ++machine.launches;
    stream_of(stream)->work.push_back([=, &kernel] {
      require(run_grid(kernel, {x, y, z}, threads, shared_bytes, arguments.data()),
              "some threads never reach a barrier or a shuffle");
    });
  });
}
