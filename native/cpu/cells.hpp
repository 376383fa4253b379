// The gates and the state update of one step. See Step for the layout.
//
// A cell runs as two passes. The chain from gates to h takes some 200 cycles, more than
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
        last_gate(step.scratch + r % kCellRows * step.state_stride),
        h(step.h + r * step.state_stride),
        c(step.c + r * step.state_stride),
        out(step.out[r] ? step.out[r] : h),
        end(step.bounds[step.slices]),
        add(step.add && step.out[r]) {}

  void emit(size_t j, Vec state) const {
    store(h + j, state);
    if (j + kLanes <= end) return store(out + j, add ? state + load(out + j) : state);
    store_first(out + j, end - j, add ? state + load_first(out + j, end - j) : state);
  }

  const float *input, *upcoming, *recurrent, *previous;
  float *last_gate, *h, *c, *out;
  size_t end;
  bool add;
};

// For each vector of units, calls use(unit, next, e). There, e[k] = exp(-x) for each of the first K
// of its gates, and `next` is where the gate after those lies.
template <typename Fit, size_t Gates, size_t K>
inline void for_gates(const Step& step, const Row& row, auto use) {
  for (size_t s = 0; s < step.slices; ++s) {
    const size_t begin = step.bounds[s], end = step.bounds[s + 1];
    const auto at = [=](size_t j, size_t gate) {
      return (Gates - 1) * begin + j + gate * (end - begin);
    };
    for_powers<Fit, K>(
        begin, end,
        [&](size_t j, size_t gate) {
          __builtin_prefetch(row.upcoming + at(j, gate), 0, 2);
          return (load(row.input + at(j, gate)) + load(row.recurrent + at(j, gate))) * -kLog2E;
        },
        [&](size_t j, const Power* e) { use(j, at(j, K), e); });
  }
}

// Returns 1 / sigmoid(x), given exp(-x).
inline Vec divisor(Power e) { return e.minus_one() + 2; }

template <typename... Passes>
inline void run_passes(const Step& step, Passes... passes) {
  for (size_t first = 0; first < step.rows; first += kCellRows) {
    const auto run = [&](auto pass) {
      for (size_t r = first; r < step.rows && r < first + kCellRows; ++r) pass(Row(step, r));
    };
    (run(passes), ...);
  }
}

// The g gate arrives doubled (see pack_gates), and tanh(x / 2) = (1 - exp(-x)) * sigmoid(x).
template <typename Fit>
[[gnu::flatten]] void lstm(const Step& step) {
  const size_t begin = step.bounds[0], end = step.bounds[step.slices];
  run_passes(
      step,
      [&](const Row& row) {
        for_gates<Fit, 4, 4>(step, row, [&](size_t j, size_t, const Power* e) {
          __builtin_prefetch(row.out + j, 1);
          store(row.c + j, load(row.c + j) / divisor(e[1]) -
                               e[2].minus_one() / (divisor(e[2]) * divisor(e[0])));
          store(row.last_gate + j, divisor(e[3]));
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
        for_gates<Fit, 3, 2>(step, row, [&](size_t j, size_t n, const Power* e) {
          __builtin_prefetch(row.out + j, 1);
          __builtin_prefetch(row.upcoming + n, 0, 2);
          Vec reset = load(row.recurrent + n);
          if (!step.reset_first) reset /= divisor(e[0]);
          store(row.c + j, load(row.input + n) + reset);
          store(row.last_gate + j, divisor(e[1]));
        });
      },
      [&](const Row& row) {
        for_tanh<Fit>(row.c, step.bounds[0], step.bounds[step.slices], [&](size_t j, Vec n, Vec d) {
          const Vec fresh = n / d;
          row.emit(j, fresh + (load(row.previous + j) - fresh) / load(row.last_gate + j));
        });
      });
}

// A plain RNN has one gate, so its slices lie end to end. Both kinds pass a NaN on.
template <typename Fit>
[[gnu::flatten]] void tanh_rnn(const Step& step) {
  run_passes(step, [&](const Row& row) {
    const auto gate = [&](size_t j) { return load(row.input + j) + load(row.recurrent + j); };
    for_powers<Fit>(
        step.bounds[0], row.end, [&](size_t j, size_t) { return gate(j) * (2 * kLog2E); },
        [&](size_t j, const Power* e) {
          const Vec x = gate(j);
          row.emit(j, x == x ? e->minus_one() / e->plus_one() : x);
        });
  });
}

[[gnu::flatten]] void relu_rnn(const Step& step) {
  run_passes(step, [&](const Row& row) {
    for (size_t j = step.bounds[0]; j < row.end; j += kLanes) {
      const Vec x = load(row.input + j) + load(row.recurrent + j);
      row.emit(j, x < 0 ? Vec{} : x);
    }
  });
}

template <typename Fit>
[[gnu::flatten]] void reset(const Step& step) {
  for (size_t r = 0; r < step.rows; ++r) {
    const Row row(step, r);
    for_gates<Fit, 3, 1>(step, row, [&](size_t j, size_t, const Power* e) {
      store(row.h + j, load(row.previous + j) / divisor(*e));
    });
  }
}

}  // namespace
}  // namespace rnnx::cpu
