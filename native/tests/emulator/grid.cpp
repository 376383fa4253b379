// A GPU thread is a fiber. One cluster runs at a time, and within it each warp runs as far ahead of
// the others as the barriers let it, so a missing barrier gives a wrong answer every time.
//
// ThreadSanitizer is told that each fiber is a thread, and that only barriers order them.
#include "grid.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "machine.hpp"

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 * 1024;

void acquire(void* address) {
  if (__tsan_acquire) __tsan_acquire(address);
}

void release(void* address) {
  if (__tsan_release) __tsan_release(address);
}

struct Barrier {
  void arrive() {
    if (++arrived < expected) return;
    arrived = 0;
    ++round;
  }
  unsigned expected, arrived = 0, round = 0;
  char tags[2] = {};  // Rounds alternate tags, so a thread that is a round ahead orders nothing.
};

// An mbarrier that expects one arrival in each phase.
struct ByteBarrier {
  Barrier phases{0};
  bool announced = false;
  int bytes = 0;
};

struct Warp {
  Barrier barrier{kWarp}, ordering{kWarp};
  Word4 slots[2][kWarp];
};

struct Block {
  Block(unsigned threads, size_t bytes) : barrier{threads}, shared(bytes, char(0xff)) {}
  Barrier barrier;
  ByteBarrier byte_barriers[2];  // At the start of shared memory.
  unsigned running = 0;          // The threads that have not ended.
  std::vector<char> shared;      // It starts as NaN.
};

struct Context {
  void* jump[5];
  void* tsan = nullptr;
};

struct Fiber : Context {
  Place place{};
  unsigned rank = 0;
  Warp* warp = nullptr;
  const Barrier* blocked = nullptr;
  unsigned round = 0;
  bool started = false, done = true;
};

// The driver's lock guards all of these.
auto& pool = *new std::deque<Fiber>;
Context host;
Fiber* current;
const Kernel* kernel;
const void* arguments;
std::vector<Block*> cluster;
Barrier* cluster_barrier;
char begun, ended;

[[gnu::noinline]] void jump_to(Context& to) { __builtin_longjmp(to.jump, 1); }

[[gnu::noinline]] void switch_to(Context& from, Context& to, ucontext_t* start = nullptr) {
  constexpr unsigned kNoSynchronisation = 1;
  if (__builtin_setjmp(from.jump)) return;
  if (to.tsan) __tsan_switch_to_fiber(to.tsan, kNoSynchronisation);
  if (start) setcontext(start);
  jump_to(to);
}

void fiber_main() {
  for (;;) {
    acquire(&begun);
    kernel->entry(arguments);
    release(&ended);
    --cluster[current->rank]->running;
    current->done = true;
    switch_to(*current, host);
  }
}

void resume(Fiber& fiber) {
  current = &fiber;
  fiber.blocked = nullptr;
  if (fiber.started) return switch_to(host, fiber);
  fiber.started = true;
  if (__tsan_create_fiber) fiber.tsan = __tsan_create_fiber(0);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Stacks are staggered, or their tops would all map to the same cache set.
  start.uc_stack.ss_size = kStackBytes - fiber.place.thread.x % 64 * 1088;
  makecontext(&start, fiber_main, 0);
  switch_to(host, fiber, &start);
}

void wait_past(const Barrier& barrier, unsigned round) {
  current->blocked = &barrier;
  current->round = round;
  switch_to(*current, host);
}

void sync(Barrier& barrier) {
  const unsigned round = barrier.round;
  release(&barrier.tags[round % 2]);
  barrier.arrive();
  wait_past(barrier, round);
  acquire(&barrier.tags[round % 2]);
}

Block& block_of(int rank) {
  if (rank < 0) return *cluster[current->rank];
  require(cluster_barrier->round, "another block's memory was used before it was known to run");
  require(cluster.at(size_t(rank))->running, "another block's memory was used after it ended");
  return *cluster[size_t(rank)];
}

char* shared_of(int rank) { return block_of(rank).shared.data(); }

ByteBarrier& byte_barrier(int rank, size_t offset) {
  require(offset == 0 || offset == 8, "an mbarrier at an unexpected address");
  return block_of(rank).byte_barriers[offset / 8];
}

void count_bytes(int rank, size_t offset, int bytes) {
  ByteBarrier& barrier = byte_barrier(rank, offset);
  require(barrier.phases.expected, "an mbarrier was used before it was initialised");
  require(bytes < 0 || !barrier.announced, "two arrivals in one phase of an mbarrier");
  release(&barrier.phases.tags[barrier.phases.round % 2]);
  barrier.announced |= bytes >= 0;
  barrier.bytes += bytes;
  if (!barrier.announced || barrier.bytes) return;
  barrier.announced = false;
  barrier.phases.arrive();
}

// Like the hardware, this sees only the parity, so a thread that is two phases late waits on.
void await_phase(size_t offset, unsigned parity) {
  Barrier& phases = byte_barrier(-1, offset).phases;
  while (phases.round % 2 == parity) wait_past(phases, phases.round);
  acquire(&phases.tags[parity]);
}

const Word4* exchange(Word4 value) {
  Warp& warp = *current->warp;
  const unsigned round = warp.barrier.round;
  warp.slots[round % 2][current->place.thread.x % kWarp] = value;
  warp.barrier.arrive();
  wait_past(warp.barrier, round);
  return warp.slots[round % 2];
}

bool run_warp(Fiber* const* lanes) {
  bool any = false;
  for (bool moved = true; moved; any |= moved) {
    moved = false;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = *lanes[lane];
      if (fiber.done || (fiber.blocked && fiber.blocked->round == fiber.round)) continue;
      resume(fiber);
      moved = true;
    }
  }
  return any;
}

bool run_cluster(const std::vector<Fiber*>& fibers) {
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t first = 0; first < fibers.size(); first += kWarp) moved |= run_warp(&fibers[first]);
  }
  return std::ranges::all_of(fibers, &Fiber::done);
}

}  // namespace

const Hardware kHardware{
    []() -> const Place& { return current->place; },
    shared_of,
    [] { sync(current->warp->ordering); },
    [] { sync(cluster[current->rank]->barrier); },
    [] { sync(*cluster_barrier); },
    [](size_t offset) { byte_barrier(-1, offset).phases.expected = 1; },
    count_bytes,
    await_phase,
    exchange,
};

bool run_grid(const Kernel& launched, Index grid, unsigned threads, size_t shared_bytes,
              const void* launch_arguments) {
  kernel = &launched;
  arguments = launch_arguments;
  if (__tsan_get_current_fiber) host.tsan = __tsan_get_current_fiber();
  const unsigned size = kernel->cluster, count = size * threads;
  if (pool.size() < count) pool.resize(count);
  std::vector<Fiber*> fibers;
  for (unsigned i = 0; i < count; ++i) fibers.push_back(&pool[i]);
  std::vector<Warp> warps(count / kWarp);
  // All blocks are created first and kept to the end, so that nothing orders one before another.
  std::vector<Block> blocks(size_t(grid.x) * grid.y, Block(threads, shared_bytes));
  std::vector<Barrier> barriers(blocks.size() / size, Barrier{count});
  cluster.resize(size);
  release(&begun);
  bool finished = true;
  for (unsigned first = 0; finished && first < blocks.size(); first += size) {
    cluster_barrier = &barriers[first / size];
    for (unsigned rank = 0; rank < size; ++rank) {
      cluster[rank] = &blocks[first + rank];
      cluster[rank]->running = threads;
    }
    for (unsigned i = 0; i < count; ++i) {
      Fiber& fiber = *fibers[i];
      fiber.rank = i / threads;
      fiber.place = {{i % threads, 0, 0}, {first % grid.x + fiber.rank, first / grid.x, 0}, grid};
      fiber.warp = &warps[i / kWarp];
      fiber.done = false;
    }
    finished = run_cluster(fibers);
    long rounds = cluster[0]->barrier.round;
    for (const ByteBarrier& barrier : cluster[0]->byte_barriers) rounds += barrier.phases.round;
    machine.most_rounds = std::max(machine.most_rounds, rounds);
  }
  acquire(&ended);
  if (!finished) pool.clear();
  return finished;
}

}  // namespace emulator
