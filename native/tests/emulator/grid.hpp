// Runs a kernel's grid on the host, and declares what such a kernel sees of its emulated GPU.
#pragma once

#include <stddef.h>

namespace emulator {

struct Index {
  unsigned x, y, z;
};

struct Word4 {
  unsigned words[4];
};

struct Place {
  Index thread, block, grid;
};

// Kernels call these through a table, so that a compiled kernel links against nothing.
struct Hardware {
  const Place& (*place)();
  // Returns the shared memory of a block in this cluster; -1 is the caller's.
  char* (*shared)(int rank);
  void (*sync_warp)();
  void (*sync_block)();
  void (*sync_cluster)();
  // These name an mbarrier by its offset in shared memory. Bytes that are announced count as
  // positive, and as the phase's one arrival. Bytes that are stored count as negative.
  void (*init_barrier)(size_t offset);
  void (*count_bytes)(int rank, size_t offset, int bytes);
  void (*await_phase)(size_t offset, unsigned parity);
  // Returns the value that each lane of the warp passed. Like a shuffle, it orders no memory.
  const Word4* (*exchange)(Word4 value);
};

struct Kernel {
  void (*entry)(const void* arguments);
  size_t argument_bytes;
  unsigned most_threads, cluster;
};

extern const Hardware kHardware;

// Returns false if some threads wait at a barrier that the others never reach.
bool run_grid(const Kernel& kernel, Index grid, unsigned threads, size_t shared_bytes,
              const void* arguments);

}  // namespace emulator
