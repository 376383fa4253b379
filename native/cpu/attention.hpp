// Attention over one sequence's states, while they are still in the cache.
#pragma once

#include "cpu/activations.hpp"

namespace rnnx::cpu {
namespace {

// The bias of the attention scores is left out, because it cancels in the softmax.
template <typename Fit>
[[gnu::flatten]] void attend(const float* states, size_t length, size_t stride, size_t width,
                             const float* weight, bool tanh_states, bool tanh_pooled, float* alpha,
                             float* pooled) {
  float most = -__builtin_inff();
  for (size_t t = 0; t < length; ++t) {
    Vec energy{};
    float rest = 0;
    const float* state = states + t * stride;
    if (tanh_states) {
      for_tanh<Fit>(state, 0, width, [&](size_t j, Vec n, Vec d) {
        energy = multiply_add(n / d, load(weight + j), energy);
      });
    } else {
      size_t j = 0;
      for (; j + kLanes <= width; j += kLanes) {
        energy = multiply_add(load(state + j), load(weight + j), energy);
      }
      for (; j < width; ++j) rest += state[j] * weight[j];
    }
    alpha[t] = sum(energy) + rest;
    most = alpha[t] > most ? alpha[t] : most;
  }
  for_powers<Fit>(
      0, length, [&](size_t t, size_t) { return (load(alpha + t) - most) * kLog2E; },
      [&](size_t t, const Power* e) { store(alpha + t, e->value()); });
  double total = 0;
  for (size_t t = 0; t < length; ++t) total += alpha[t];
  const float scale = float(1 / total);
  for (size_t t = 0; t < length; ++t) alpha[t] *= scale;

  // Summing in chunks keeps rounding errors from adding up over a long sequence.
  constexpr size_t kRun = 64;
  for (size_t j = 0; j < width; j += kLanes) {
    Vec mean{};
    for (size_t start = 0; start < length; start += kRun) {
      Vec run{};
      for (size_t t = start; t < length && t < start + kRun; ++t) {
        run = multiply_add(splat(alpha[t]), load(states + t * stride + j), run);
      }
      mean += run;
    }
    store(pooled + j, mean);
  }
  if (!tanh_pooled) return;
  for_tanh<Fit>(pooled, 0, width, [&](size_t j, Vec n, Vec d) { store(pooled + j, n / d); });
}

}  // namespace
}  // namespace rnnx::cpu
