set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${RNNX_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
# A wheel's build has its requirements' site-packages on the prefix path. `make test` leaves a copy.
file(GLOB venv_packages ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages)
find_path(RNNX_JSON_INCLUDE nlohmann/json.hpp PATHS ${venv_packages}
          PATH_SUFFIXES nlohmann_json/include NO_CACHE)
if(NOT RNNX_JSON_INCLUDE)
  message(FATAL_ERROR "rnnx needs the headers of JSON for Modern C++. Install nlohmann-json3-dev "
                      "(Debian, Ubuntu) or json-devel (Fedora), or add them to CMAKE_PREFIX_PATH.")
endif()

# Each group compiles as one unit, since most of a small file's compile time goes on its headers.
add_library(rnnx SHARED)
set_target_properties(rnnx PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(rnnx_group name)
  target_sources(rnnx PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
endfunction()

# Each folder depends only on those above it here.
rnnx_group(bundle bundle/bundle.cpp bundle/call.cpp bundle/file.cpp bundle/json.cpp
           bundle/manifest.cpp bundle/network.cpp bundle/onnx.cpp bundle/safetensors.cpp
           bundle/sha256.cpp)
rnnx_group(cpu cpu/block.cpp cpu/dispatch.cpp cpu/matrix.cpp cpu/packed.cpp cpu/recurrence.cpp
           cpu/session.cpp cpu/worker.cpp)
rnnx_group(operator operator/custom_op.cpp operator/node.cpp)
rnnx_group(cuda cuda/compiler.cpp cuda/device.cpp cuda/launches.cpp cuda/layout.cpp
           cuda/libraries.cpp cuda/model.cpp cuda/program.cpp cuda/schedule.cpp cuda/session.cpp)
rnnx_group(interface engines/fused.cpp engines/reference_check.cpp engines/streams.cpp src/api.cpp
           src/model.cpp)
include(cuda/sources.cmake)
add_library(rnnx::rnnx ALIAS rnnx)
# This number changes only if a release breaks the ABI of rnnx.h.
set_target_properties(rnnx PROPERTIES SOVERSION 1)
target_compile_definitions(rnnx PRIVATE RNNX_VERSION="${PROJECT_VERSION}")
target_include_directories(rnnx PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE .)
target_include_directories(rnnx SYSTEM PRIVATE ${RNNX_JSON_INCLUDE})
target_link_libraries(rnnx PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(rnnx PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

include(cmake/engines.cmake)

if(RNNX_EMULATED_X86)
  include(tests/x86.cmake)
endif()

# The kernels' one source file is compiled once for each instruction set.
function(rnnx_kernels name)
  string(MAKE_C_IDENTIFIER ${name} isa)
  add_library(rnnx_${isa} OBJECT cpu/kernels.cpp)
  target_include_directories(rnnx_${isa} PRIVATE .)
  target_compile_definitions(rnnx_${isa} PRIVATE RNNX_ISA=${isa} RNNX_NAME="${name}")
  if(RNNX_EMULATED_X86)
    rnnx_emulate(rnnx_${isa} ${ARGN})
  else()
    target_compile_options(rnnx_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  endif()
  target_sources(rnnx PRIVATE $<TARGET_OBJECTS:rnnx_${isa}>)
endfunction()

rnnx_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rnnx_kernels(avx2 -mavx2 -mfma)
  rnnx_kernels(avx2-vnni -mavx2 -mfma -mavxvnni)
  rnnx_kernels(avx512 -mavx512f -mavx512bw -mfma)
  rnnx_kernels(avx512-vnni -mavx512f -mavx512bw -mfma -mavx512vnni)
endif()

include(cmake/install.cmake)

if(RNNX_TESTS)
  add_subdirectory(tests)
endif()
if(RNNX_FUZZ)
  add_subdirectory(fuzz)
endif()
