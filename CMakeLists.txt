cmake_minimum_required(VERSION 3.21)
project(rnnx VERSION 0.1.0 LANGUAGES CXX)

if(SKBUILD AND NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/src/rnnx/runtime")
  message(FATAL_ERROR "src/rnnx/runtime should be a symbolic link to a folder. "
                      "Clone again with: git clone -c core.symlinks=true")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "rnnx needs GCC 11 or later. Set CXX to one, or to Clang.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(RNNX_ORT "Add the engine ort, and link ONNX Runtime" OFF)
option(RNNX_TRT "Add the engine trt, and link TensorRT" OFF)
option(RNNX_TESTS "Build the native test programs" OFF)
option(RNNX_FUZZ "Build the bundle reader's fuzz target, on libFuzzer with Clang" OFF)
option(RNNX_EMULATED_X86 "For the tests: run every x86 kernel through SIMDe" OFF)
option(RNNX_WERROR "Make warnings errors" OFF)

add_subdirectory(native)
