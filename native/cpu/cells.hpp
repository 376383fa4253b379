// The gates and the state update of one step. See Step for the layout.
//
// A cell runs as several short passes. The chain from gates to h takes some 200 cycles, more than
// the processor can look ahead, so a single pass would leave its execution units mostly idle.
#pragma once

#include "cpu/activations.hpp"
#include "cpu/kernels.hpp"

namespace rnnx::cpu {
namespace {

// One row of a step. Everything is indexed from the layer's first unit or gate.
struct Row {
  Row(const Step& step, size_t r)
      : input(step.input[r]),
        upcoming(r < step.upcoming_rows ? step.upcoming[r] : input),
        recurrent(step.recurrent + r * step.recurrent_stride),
        previous(step.previous + r * step.state_stride),
        m(step.scratch + r % kCellRows * kScratchPerUnit * step.state_stride),
        last_gate(m + 4 * step.state_stride),
        h(step.h + r * step.state_stride),
        c(step.c + r * step.state_stride),
        out(step.out[r] ? step.out[r] : h),
        end(step.bounds[step.slices]),
        add(step.add && step.out[r]) {}

  // m = exp(-x) - 1. Then sigmoid(x) = 1 / (m + 2) and tanh(x / 2) = -m / (m + 2), so one loop
  // serves every gate, with no padding between them.
  template <typename Fit>
  void exponentiate(size_t begin, size_t end) const {
    for_powers<Fit>(
        begin, end,
        [this](size_t j) {
          __builtin_prefetch(upcoming + j, 0, 2);
          return (load(input + j) + load(recurrent + j)) * -kLog2E;
        },
        [this](size_t j, Power e) { store(m + j, e.minus_one()); });
  }

  void emit(size_t j, Vec state) const {
    store(h + j, state);
    if (j + kLanes <= end) return store(out + j, add ? state + load(out + j) : state);
    store_first(out + j, end - j, add ? state + load_first(out + j, end - j) : state);
  }

  const float *input, *upcoming, *recurrent, *previous;
  float *m, *last_gate, *h, *c, *out;
  size_t end;
  bool add;
};

// Calls visit(unit, its first gate, the distance between its gates) for each vector of units.
template <size_t Gates, typename Visit>
inline void for_units(const Step& step, Visit visit) {
  for (size_t s = 0; s < step.slices; ++s) {
    const size_t begin = step.bounds[s], end = step.bounds[s + 1];
    for (size_t j = begin; j < end; j += kLanes) visit(j, (Gates - 1) * begin + j, end - begin);
  }
}

template <typename... Passes>
inline void run_passes(const Step& step, Passes... passes) {
  for (size_t first = 0; first < step.rows; first += kCellRows) {
    const auto run = [&](auto pass) {
      for (size_t r = first; r < step.rows && r < first + kCellRows; ++r) pass(Row(step, r));
    };
    (run(passes), ...);
  }
}

// The g gate arrives doubled; see pack_gates.
template <typename Fit>
[[gnu::flatten]] void lstm(const Step& step) {
  const size_t begin = step.bounds[0], end = step.bounds[step.slices];
  run_passes(
      step, [&](const Row& row) { row.exponentiate<Fit>(4 * begin, 4 * end); },
      [&](const Row& row) {
        for_units<4>(step, [&](size_t j, size_t at, size_t n) {
          __builtin_prefetch(row.out + j, 1);
          const Vec i = load(row.m + at), f = load(row.m + at + n), g = load(row.m + at + 2 * n);
          store(row.c + j, load(row.c + j) / (f + 2) - g / ((g + 2) * (i + 2)));
          store(row.last_gate + j, load(row.m + at + 3 * n) + 2);
        });
      },
      [&](const Row& row) {
        for_tanh<Fit>(row.c, begin, end, [&](size_t j, Vec n, Vec d) {
          row.emit(j, n / (d * load(row.last_gate + j)));
        });
      });
}

template <typename Fit>
[[gnu::flatten]] void gru(const Step& step) {
  run_passes(
      step,
      [&](const Row& row) {
        for (const size_t* bound = step.bounds; bound < step.bounds + step.slices; ++bound) {
          row.exponentiate<Fit>(3 * bound[0], bound[0] + 2 * bound[1]);
        }
      },
      [&](const Row& row) {
        for_units<3>(step, [&](size_t j, size_t at, size_t n) {
          __builtin_prefetch(row.out + j, 1);
          __builtin_prefetch(row.upcoming + at + 2 * n, 0, 2);
          Vec reset = load(row.recurrent + at + 2 * n);
          if (!step.reset_first) reset /= load(row.m + at) + 2;
          store(row.c + j, load(row.input + at + 2 * n) + reset);
          store(row.last_gate + j, load(row.m + at + n) + 2);
        });
      },
      [&](const Row& row) {
        for_tanh<Fit>(row.c, step.bounds[0], step.bounds[step.slices], [&](size_t j, Vec n, Vec d) {
          const Vec fresh = n / d;
          row.emit(j, fresh + (load(row.previous + j) - fresh) / load(row.last_gate + j));
        });
      });
}

// The layer is one slice.
template <typename Fit>
[[gnu::flatten]] void reset(const Step& step) {
  for (size_t r = 0; r < step.rows; ++r) {
    const Row row(step, r);
    for_powers<Fit, 1>(
        0, row.end,
        [&](size_t j) { return (load(row.input + j) + load(row.recurrent + j)) * -kLog2E; },
        [&](size_t j, Power e) { store(row.h + j, load(row.previous + j) / e.plus_one()); });
  }
}

}  // namespace
}  // namespace rnnx::cpu
