#include "cuda/layout.hpp"

#include "cuda/kernels/arguments.hpp"

namespace rnnx::cuda {
namespace {

constexpr size_t kWarp = 32, kUnitsPerWarp = kWarp / kLanesPerUnit;
constexpr size_t kLargestCluster = 8;  // Every GPU that has clusters supports this size.
constexpr size_t kMostWarps = 24;
// A thread needs this many registers beside its weights, or it spills.
constexpr size_t kWorkingRegisters = 64;

// Registers are split among four schedulers, and given out eight at a time.
size_t registers_per_thread(const Chip& chip, size_t warps) {
  return std::min<size_t>(255, size_t(chip.registers) / 4 / divide_up(warps, 4) / kWarp / 8 * 8);
}

}  // namespace

// Prefers the smallest cluster that keeps half of the weights in registers, because its barrier is
// the cheapest. Failing that, it takes the largest that fits at all.
std::optional<Layout> fit(const Chip& chip, size_t gates, size_t hidden, bool half) {
  const size_t per_word = half ? 2 : 1, depth = divide_up(hidden, kLanesPerUnit * per_word);
  const size_t width = half ? 4 : gates;  // Tensor cores take registers in pairs.
  std::optional<Layout> best;
  for (size_t blocks = 1; blocks <= (chip.clusters ? kLargestCluster : 1); blocks *= 2) {
    const size_t warps = divide_up(hidden, blocks * kUnitsPerWarp);
    const size_t units = warps * kUnitsPerWarp, threads = warps * kWarp;
    const size_t registers = registers_per_thread(chip, warps);
    if (warps > kMostWarps || registers < kWorkingRegisters + width) continue;
    const size_t held = std::min(depth, (registers - kWorkingRegisters) / width);
    const size_t state = blocks * units / per_word * (half ? kHalfRows : kSingleRows);
    const size_t barriers = blocks > 1 ? kClusterBarrierWords : 0;
    const size_t shared_bytes = 4 * (barriers + 2 * state + (depth - held) * gates * threads);
    if (shared_bytes > size_t(chip.shared_bytes)) continue;
    best = {blocks, units, threads, depth, held, shared_bytes};
    if (2 * held >= depth) break;
  }
  return best;
}

}  // namespace rnnx::cuda
