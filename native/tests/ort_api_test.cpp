// Compiles only if operator/ort_api.hpp agrees with ONNX Runtime's own header.
#include "operator/ort_api.hpp"

#include <onnxruntime_c_api.h>

#include <type_traits>

#pragma GCC diagnostic ignored "-Wignored-attributes"

namespace {

namespace ort = rnnx::ort;
using ort::CustomOp;

// Maps one of the header's types to the type that rnnx declares in its place.
template <typename T>
struct Ours {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == 4);
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <typename T>
using ours = typename Ours<T>::type;
template <typename T>
struct Ours<T*> {
  using type = ours<T>*;
};
template <>
struct Ours<const OrtCustomOp> {
  using type = const ort::CustomOp;
};
template <typename Result, typename... Parameters, bool kNoexcept>
struct Ours<Result(Parameters...) noexcept(kNoexcept)> {
  using type = ours<Result>(ours<Parameters>...);
};

#define CHECK_FUNCTION(index, name, Result, ...)                  \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*)); \
  static_assert(std::is_same_v<ours<decltype(OrtApi::name)>, Result (*)(__VA_ARGS__)>);
RNNX_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_MEMBER(Theirs, Own, name)                         \
  static_assert(offsetof(Theirs, name) == offsetof(Own, name)); \
  static_assert(std::is_same_v<ours<decltype(Theirs::name)>, decltype(Own::name)>)
#define CHECK_OPERATOR(name) CHECK_MEMBER(OrtCustomOp, ort::CustomOp, name)
CHECK_MEMBER(OrtApiBase, ort::ApiBase, GetApi);
CHECK_OPERATOR(version);
CHECK_OPERATOR(GetName);
CHECK_OPERATOR(GetExecutionProviderType);
CHECK_OPERATOR(GetInputType);
CHECK_OPERATOR(GetInputTypeCount);
CHECK_OPERATOR(GetOutputType);
CHECK_OPERATOR(GetOutputTypeCount);
CHECK_OPERATOR(KernelDestroy);
CHECK_OPERATOR(GetInputCharacteristic);
CHECK_OPERATOR(GetOutputCharacteristic);
CHECK_OPERATOR(GetInputMemoryType);
CHECK_OPERATOR(CreateKernelV2);
CHECK_OPERATOR(KernelComputeV2);
static_assert(sizeof(OrtCustomOp) == sizeof(ort::CustomOp) || ORT_API_VERSION > ort::kApiVersion);

static_assert(ort::kApiVersion <= ORT_API_VERSION);
static_assert(ort::kFail == ORT_FAIL && ort::kDefaultMemory == OrtMemTypeDefault);
static_assert(ort::kRequired == INPUT_OUTPUT_REQUIRED && ort::kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(ort::kFloat == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT &&
              ort::kInt32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 &&
              ort::kInt64 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(std::is_same_v<decltype(&RegisterCustomOps), RegisterCustomOpsFn>);

}  // namespace
