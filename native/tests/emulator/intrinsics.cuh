// CUDA C++ on the host, in place of cuda/kernels/intrinsics.cuh.
#pragma once

#include "grid.hpp"

#ifndef RNNX_BLOCKS
#define RNNX_BLOCKS 1
#endif

#define __device__
#define __forceinline__ inline
#define threadIdx (own_place().thread)
#define blockIdx (own_place().block)
#define gridDim (own_place().grid)

#define RNNX_KERNEL(name, Arguments, threads)                                                   \
  static void name##_body(const Arguments a);                                                   \
  extern "C" [[gnu::visibility("default")]] const emulator::Kernel name##_kernel{               \
      [](const void* a) { name##_body(*static_cast<const Arguments*>(a)); }, sizeof(Arguments), \
      threads, RNNX_BLOCKS};                                                                    \
  static void name##_body(const Arguments a)

extern "C" {
[[gnu::visibility("default")]] const emulator::Hardware* hardware;
float expf(float), tanhf(float), fabsf(float), fmaxf(float, float);
}

inline float fast_exp(float x) { return expf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

// The result is constant for as long as a kernel's thread lives.
[[gnu::const, gnu::noinline]] inline const emulator::Place& own_place() {
  return hardware->place();
}
[[gnu::const, gnu::noinline]] inline unsigned* shared_memory() {
  return reinterpret_cast<unsigned*>(hardware->shared(-1));
}

inline void __syncthreads() { hardware->sync_block(); }

inline float __shfl_xor_sync(unsigned, float value, int bits) {
  const emulator::Word4* lanes = hardware->exchange({{__float_as_uint(value)}});
  return __uint_as_float(lanes[(threadIdx.x % 32) ^ bits].words[0]);
}

// The fragments of PTX's mma.m16n8k8, as CUTLASS's SM75_16x8x8_F32F16F16F32_TN also lays them out.
[[gnu::noinline]] inline void mma(float (&sums)[4], unsigned upper, unsigned lower,
                                  unsigned right) {
  const emulator::Word4* lanes = hardware->exchange({{upper, lower, right}});
  const auto half = [](unsigned word) {
    // The half's bits move into a float's fields, and the scale corrects the exponent bias.
    return __uint_as_float((word & 0x8000) << 16 | (word & 0x7fff) << 13) * 0x1p112f;
  };
  const unsigned lane = threadIdx.x % 32;
#pragma GCC unroll 16
  for (unsigned n = 0; n < 16; ++n) {
    const unsigned i = n % 4, pair = n / 4;
    const unsigned a = lanes[lane / 4 * 4 + pair].words[i / 2];
    const unsigned b = lanes[(lane % 4 * 2 + i % 2) * 4 + pair].words[2];
    sums[i] += half(a) * half(b) + half(a >> 16) * half(b >> 16);
  }
}

inline void __syncwarp() { hardware->sync_warp(); }
inline void sync_cluster() { hardware->sync_cluster(); }

inline size_t offset_of(const unsigned* pointer) { return size_t(pointer - shared_memory()) * 4; }

inline void init_barrier(unsigned* barrier) { hardware->init_barrier(offset_of(barrier)); }

inline void expect_bytes(unsigned* barrier, unsigned bytes) {
  hardware->count_bytes(-1, offset_of(barrier), int(bytes));
}

// The word lands at once, which is the worst case for a thread that still reads the old one.
inline void send(int rank, unsigned* target, unsigned word, unsigned* barrier) {
  *reinterpret_cast<unsigned*>(hardware->shared(rank) + offset_of(target)) = word;
  hardware->count_bytes(rank, offset_of(barrier), -4);
}

inline void await_phase(unsigned* barrier, unsigned parity) {
  hardware->await_phase(offset_of(barrier), parity);
}
