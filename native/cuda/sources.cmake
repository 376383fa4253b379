# Embeds the kernels' text in the library, for NVRTC.
set(entries "")
foreach(name arguments.hpp cell.cuh embed.cu head.cu intrinsics.cuh persistent.cu stepwise.cu)
  set(path "${CMAKE_CURRENT_LIST_DIR}/kernels/${name}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT kernel_sources.cpp @ONLY CONTENT [[
#include "cuda/compiler.hpp"
static constexpr rnnx::cuda::Source kAll[] = {@entries@};
constinit const std::span<const rnnx::cuda::Source> rnnx::cuda::kSources = kAll;
]])
target_sources(rnnx PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.cpp")
