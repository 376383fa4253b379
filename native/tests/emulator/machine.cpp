#include "machine.hpp"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace emulator {

Machine& machine = *new Machine;

void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "emulator: %s\n", rule);
  std::abort();
}

CUstream stream_of(CUstream stream) {
  require(!stream || machine.streams.contains(stream), "no such stream");
  return stream ? stream : &machine.default_stream;
}

void drain(CUstream stream) {
  for (; !stream->work.empty(); stream->work.pop_front()) stream->work.front()();
}

void drain_all() {
  drain(&machine.default_stream);
  for (const CUstream stream : machine.streams) drain(stream);
}

bool fails_now() { return machine.calls_to_failure >= 0 && machine.calls_to_failure-- == 0; }

const Allocation* allocation_of(const void* address, size_t bytes) {
  const char* first = static_cast<const char*>(address);
  auto found = machine.memory.upper_bound(first);
  if (found == machine.memory.begin()) return nullptr;
  const auto& [start, allocation] = *--found;
  if (first >= start + allocation.bytes) return nullptr;
  require(first + bytes <= start + allocation.bytes, "a range runs past its allocation");
  require(!allocation.context || allocation.context == current_context(), "another GPU's memory");
  return &allocation;
}

}  // namespace emulator

using emulator::machine;

// The tests control and inspect the emulator through these functions.
extern "C" {

// Returns how many calls were still to come before the last failure asked for, or -1.
long emulator_fail_after(long calls) {
  const long left = machine.calls_to_failure;
  machine.calls_to_failure = calls;
  return left;
}

long emulator_launches() { return machine.launches; }

// Counts from the last call of this function.
long emulator_most_rounds() { return std::exchange(machine.most_rounds, 0); }

long emulator_objects() { return machine.objects + long(machine.memory.size()); }

long emulator_device_bytes() {
  long total = 0;
  for (const auto& [_, allocation] : machine.memory)
    total += allocation.context ? allocation.bytes : 0;
  return total;
}
}
