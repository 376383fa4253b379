// The part of ONNX Runtime's C interface that the operator uses. It is declared here so that rnnx
// builds without ONNX Runtime, and serves whichever copy of it loads this library.
// native/tests/ort_api_test.cpp checks these declarations against ONNX Runtime's own header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

struct OrtApi;
struct OrtApiBase;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtKeyValuePairs;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtValue;

// Adds our operator to a session's options. ONNX Runtime looks this name up in the library.
extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base);

namespace rnnx::ort {

constexpr uint32_t kApiVersion = 24;  // That of ONNX Runtime 1.24.

// Members of ONNX Runtime's enumerations, which are passed as `int`.
constexpr int kFail = 1, kFloat = 1, kInt32 = 6, kInt64 = 7, kRequired = 0, kOptional = 1,
              kDefaultMemory = 0;

// OrtApiBase.
struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
};

// OrtCustomOp. The members that are left null here are optional.
struct CustomOp {
  uint32_t version = kApiVersion;
  void* CreateKernel = nullptr;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute = nullptr;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* variadic[4] = {};
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* shapes_versions_and_aliases[7] = {};
};

// OrtApi is a table of functions that only ever grows at its end. Each line here has a function's
// place in it, its name, its result and its parameters.
#define RNNX_ORT_FUNCTIONS(F)                                                                     \
  F(0, CreateStatus, OrtStatus*, int, const char*)                                                \
  F(2, GetErrorMessage, const char*, const OrtStatus*)                                            \
  F(26, CreateCustomOpDomain, OrtStatus*, const char*, OrtCustomOpDomain**)                       \
  F(27, CustomOpDomain_Add, OrtStatus*, OrtCustomOpDomain*, const CustomOp*)                      \
  F(28, AddCustomOpDomain, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                    \
  F(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                      \
  F(87, KernelInfoGetAttribute_string, OrtStatus*, const OrtKernelInfo*, const char*, char*,      \
    size_t*)                                                                                      \
  F(90, KernelContext_GetInput, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)    \
  F(91, KernelContext_GetOutput, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t,   \
    OrtValue**)                                                                                   \
  F(93, ReleaseStatus, void, OrtStatus*)                                                          \
  F(230, KernelInfo_GetInputCount, OrtStatus*, const OrtKernelInfo*, size_t*)                     \
  F(231, KernelInfo_GetOutputCount, OrtStatus*, const OrtKernelInfo*, size_t*)                    \
  F(249, KernelInfoGetConstantInput_tensor, OrtStatus*, const OrtKernelInfo*, size_t, int*,       \
    const OrtValue**)                                                                             \
  F(274, KernelContext_ParallelFor, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), \
    size_t, size_t, void*)                                                                        \
  F(297, GetKeyValue, const char*, const OrtKeyValuePairs*, const char*)                          \
  F(300, ReleaseKeyValuePairs, void, OrtKeyValuePairs*)                                           \
  F(378, GetTensorData, OrtStatus*, const OrtValue*, const void**)                                \
  F(391, KernelInfo_GetConfigEntries, OrtStatus*, const OrtKernelInfo*, OrtKeyValuePairs**)       \
  F(414, GetTensorElementTypeAndShapeDataReference, OrtStatus*, const OrtValue*, int*,            \
    const int64_t**, size_t*)

class Api {
 public:
  explicit Api(const OrtApi* table) : table_(reinterpret_cast<void* const*>(table)) {}

#define RNNX_CALL(index, name, Result, ...)                                        \
  Result name(auto... arguments) const {                                           \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(table_[index])(arguments...); \
  }
  RNNX_ORT_FUNCTIONS(RNNX_CALL)
#undef RNNX_CALL

  // Throws the error that a function returned, if it returned one.
  void check(OrtStatus* status) const {
    if (!status) return;
    const std::runtime_error error(GetErrorMessage(status));
    ReleaseStatus(status);
    throw error;
  }

  // Runs `work`, and returns what it throws as an error for ONNX Runtime.
  OrtStatus* guard(auto work) const noexcept {
    try {
      work();
      return nullptr;
    } catch (const std::exception& error) {
      return CreateStatus(kFail, error.what());
    }
  }

 private:
  void* const* table_;
};

}  // namespace rnnx::ort
