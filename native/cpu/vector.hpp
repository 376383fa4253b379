// The vector type of the instruction set being compiled. All of it has internal linkage.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace rnnx::cpu {
namespace {

// A tile of sums, one row of weights and one broadcast must fit in the registers together.
#if defined(__AVX512F__)
constexpr size_t kLanes = 16, kTileRows = 5, kTileVectors = 5;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8, kTileRows = 4, kTileVectors = 3;
#elif defined(__aarch64__)
constexpr size_t kLanes = 4, kTileRows = 5, kTileVectors = 4;
#else
constexpr size_t kLanes = 4, kTileRows = 3, kTileVectors = 3;
#endif

// This many exponentials are computed side by side.
constexpr size_t kChains = 4;

// This loop is unrolled, so that the arrays it indexes live in registers. Sanitizer and emulation
// builds leave it rolled, to compile faster.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(RNNX_EMULATED_X86)
#define RNNX_EACH(i, count) for (size_t i = 0; i < (count); ++i)
#else
#define RNNX_EACH(i, count) _Pragma("GCC unroll 16") for (size_t i = 0; i < (count); ++i)
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

inline Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

// Pins a value in a register. GCC would otherwise load it again for each use.
template <typename Vector = Vec>
inline Vector load_once(const float* from) {
  Vector v = Vector(load(from));
#if defined(__x86_64__) && !defined(RNNX_EMULATED_X86)
  asm("" : "+v"(v));
#endif
  return v;
}

inline void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// These two touch only the first `count` lanes.
inline Vec load_first(const float* from, size_t count) {
#if defined(__AVX512F__) && !defined(RNNX_EMULATED_X86)
  return _mm512_maskz_loadu_ps(__mmask16((1 << count) - 1), from);
#elif defined(__AVX2__) && !defined(RNNX_EMULATED_X86)
  return _mm256_maskload_ps(from, __m256i(Bits{0, 1, 2, 3, 4, 5, 6, 7} < uint32_t(count)));
#else
  Vec v{};
  RNNX_EACH (i, kLanes) v[i] = i < count ? from[i] : 0;
  return v;
#endif
}

inline void store_first(float* to, size_t count, Vec v) {
#if defined(__AVX512F__) && !defined(RNNX_EMULATED_X86)
  _mm512_mask_storeu_ps(to, __mmask16((1 << count) - 1), v);
#else
  RNNX_EACH (i, kLanes) {
    if (i < count) to[i] = v[i];
  }
#endif
}

inline Vec splat(float x) { return x - Vec{}; }

// NaN becomes `low`, so whatever lies in a vector's unused lanes comes out finite.
inline Vec clamp(Vec x, float low, float high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, x, splat(low)), splat(high));
#elif defined(__AVX2__)
  return _mm256_min_ps(_mm256_max_ps(x, splat(low)), splat(high));
#else
  x = x > low ? x : splat(low);
  return x < high ? x : splat(high);
#endif
}

// Uses the fused instruction if there is one. GCC would otherwise fuse some chains and not others.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Combines a vector's two halves, and then theirs, until one lane is left.
template <typename Lane, size_t Count = kLanes>
inline Lane fold(auto vector, auto combine) {
  if constexpr (Count == 2) {
    return combine(vector[0], vector[1]);
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof(Lane) * Count / 2)));
    struct Halves {
      Half low, high;
    };
    const auto [low, high] = __builtin_bit_cast(Halves, vector);
    return fold<Lane, Count / 2>(combine(low, high), combine);
  }
}

inline float sum(Vec v) {
  return fold<float>(v, [](auto a, auto b) { return a + b; });
}

}  // namespace
}  // namespace rnnx::cpu
