// Integer dot products in the instruction set being compiled. Each is exact, so all sets agree.
//
// A 32-bit word holds two 16-bit values or, where there is VNNI, four bytes. AVX2's own product of
// bytes saturates, and avoiding that would cost what it saves, so there int8 takes 16 bits too.
#pragma once

#include "cpu/vector.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace rnnx::cpu {
namespace {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

struct Pairs {
  using Level = int16_t;
  static constexpr int kZero = 0;

  static Ints add_dots(Ints sums, Ints activations, Ints weights) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(activations), __m512i(weights)));
#elif defined(__AVXVNNI__)
    return Ints(_mm256_dpwssd_epi32(__m256i(sums), __m256i(activations), __m256i(weights)));
#elif defined(__AVX512F__)
    return sums + Ints(_mm512_madd_epi16(__m512i(activations), __m512i(weights)));
#elif defined(__AVX2__)
    return sums + Ints(_mm256_madd_epi16(__m256i(activations), __m256i(weights)));
#elif defined(__x86_64__)
    return sums + Ints(_mm_madd_epi16(__m128i(activations), __m128i(weights)));
#elif defined(__aarch64__)
    // A tile takes each factor apart once, however many products it has a part in.
    const int32x4_t x = int32x4_t(activations), w = int32x4_t(weights);
    const int32x4_t low = vmlal_s16(int32x4_t(sums), vmovn_s32(x), vmovn_s32(w));
    return Ints(vmlal_s16(low, vshrn_n_s32(x, 16), vshrn_n_s32(w, 16)));
#else
    return sums + (activations >> 16) * (weights >> 16) +
           (activations << 16 >> 16) * (weights << 16 >> 16);
#endif
  }
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr size_t kIntegerTileRows = kTileRows;

struct Bytes {
  using Level = uint8_t;  // VNNI takes one factor unsigned, so activations are raised by kZero.
  static constexpr int kZero = 128;

  static Ints add_dots(Ints sums, Ints activations, Ints weights) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(activations), __m512i(weights)));
#else
    return Ints(_mm256_dpbusd_epi32(__m256i(sums), __m256i(activations), __m256i(weights)));
#endif
  }
};
#else
constexpr size_t kIntegerTileRows = kTileRows - 1;  // The products need registers of their own.

#if defined(__aarch64__)
struct Bytes : Pairs {
  // A product of two bytes fits in 16 bits.
  static Ints add_dots(Ints sums, Ints activations, Ints weights) {
    return Ints(vpadalq_s16(int32x4_t(sums), int16x8_t(activations) * int16x8_t(weights)));
  }
};
#else
using Bytes = Pairs;
#endif
#endif

}  // namespace
}  // namespace rnnx::cpu
