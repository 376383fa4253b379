# Builds against an installed rnnx: cmake -S examples -B out -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.21)
project(rnnx_examples LANGUAGES C CXX)

find_package(rnnx REQUIRED)
find_package(Threads REQUIRED)

add_executable(classify classify.c)
set_target_properties(classify PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(classify PRIVATE rnnx::rnnx)

add_executable(threads threads.cpp)
set_target_properties(threads PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_link_libraries(threads PRIVATE rnnx::rnnx Threads::Threads)
