// The emulated GPUs' state, which the driver and cuBLAS share. It models no timing.
#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>

struct CUctx_st {
  int capability, registers, shared_bytes;
  bool clusters;
};

// Queued work is done only when it is waited for.
struct CUstream_st {
  std::deque<std::function<void()>> work;
};

namespace emulator {

struct Allocation {
  size_t bytes;
  CUcontext context;  // Null for pinned memory.
};

struct Machine {
  std::recursive_mutex lock;
  std::map<const char*, Allocation> memory;
  std::set<CUstream> streams;
  CUstream_st default_stream;
  long calls_to_failure = -1, launches = 0, objects = 0;
  long most_rounds = 0;  // The most barriers that one cluster has passed in one launch.
};

extern Machine& machine;

// Prints the rule and ends the process if it is broken.
void require(bool kept, const char* rule);

CUcontext current_context();
CUstream stream_of(CUstream stream);
void drain(CUstream stream);
void drain_all();

// Returns whether this is the call that a test chose to fail.
bool fails_now();

// Returns null for ordinary host memory. The whole range must lie in one allocation.
const Allocation* allocation_of(const void* address, size_t bytes);

}  // namespace emulator
