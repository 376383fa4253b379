// Activations as ratios of exponentials, so that a product of two costs one division.
#pragma once

#include "cpu/vector.hpp"

namespace rnnx::cpu {
namespace {

constexpr float kLog2E = 1.44269504f;

// Holds 2^x as scale * (1 + rest), which gives 2^x - 1 without cancellation near zero.
struct Power {
  Vec scale, rest;

  Vec value() const { return multiply_add(scale, rest, scale); }
  Vec plus_one() const { return multiply_add(scale, rest, scale + 1.0f); }
  Vec minus_one() const { return multiply_add(scale, rest, scale - 1.0f); }
};

// Minimax fits of (2^f - 1) / f on [-0.5, 0.5].
struct Exact {  // The relative error is 1.1e-8.
  static constexpr float kTerms[] = {1.54035123e-4f, 1.33907355e-3f, 9.6182375e-3f,
                                     5.55035743e-2f, 0.240226498f,   0.693147188f};
};

struct Coarse {  // The relative error is 4.4e-4, a ninth of int8's own rounding.
  static constexpr float kTerms[] = {0.05550396f, 0.24202888f, 0.6931783f};
};

// Computes N powers together, one stage at a time. Each is a long dependency chain, and the
// processor's reorder window is too small to overlap chains that follow one another.
template <typename Fit, size_t N>
inline void powers_of_two(const Vec (&x)[N], Power (&powers)[N]) {
  // The sum rounds x, and leaves it in the low bits as a biased exponent.
  constexpr float kRound = 12582912.0f + 127.0f;
  Vec f[N], rounded[N], p[N];
  // The exponent is clamped, so that a product of two powers stays finite.
  RNNX_EACH (i, N) f[i] = clamp(x[i], -60.0f, 60.0f);
  RNNX_EACH (i, N) rounded[i] = f[i] + kRound;
  RNNX_EACH (i, N) f[i] -= rounded[i] - kRound;
  RNNX_EACH (i, N) p[i] = splat(Fit::kTerms[0]);
  RNNX_EACH (term, sizeof Fit::kTerms / sizeof(float) - 1) {
    RNNX_EACH (i, N) p[i] = multiply_add(p[i], f[i], splat(Fit::kTerms[term + 1]));
  }
  RNNX_EACH (i, N) powers[i] = {Vec(Bits(rounded[i]) << 23), p[i] * f[i]};
}

// For each vector from j to `end`, calls use(j, powers), where powers[k] = 2^exponent(j, k) and
// k < K. N vectors are taken at once.
template <typename Fit, size_t K = 1, size_t N = kChains / K>
inline void for_powers(size_t j, size_t end, auto exponent, auto use) {
  for (; j + (N - 1) * kLanes < end; j += N * kLanes) {
    Vec x[N * K];
    Power powers[N * K];
    RNNX_EACH (i, N * K) x[i] = exponent(j + i / K * kLanes, i % K);
    powers_of_two<Fit>(x, powers);
    RNNX_EACH (i, N) use(j + i * kLanes, powers + i * K);
  }
  if constexpr (N > 1) for_powers<Fit, K, N / 2>(j, end, exponent, use);
}

// Calls use(j, n, d), where n / d = tanh(x[j]). The caller may fold a factor into the division.
template <typename Fit, typename Use>
inline void for_tanh(const float* x, size_t begin, size_t end, Use use) {
  for_powers<Fit>(
      begin, end, [x](size_t j, size_t) { return load(x + j) * (2 * kLog2E); },
      [&](size_t j, const Power* e) { use(j, e->minus_one(), e->plus_one()); });
}

}  // namespace
}  // namespace rnnx::cpu
