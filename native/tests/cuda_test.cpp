// The cuda engine's kernels and launch code against the reference, on the emulator, where they can
// run under the sanitizers. `cuda_test quick` runs one small case.
#include <thread>

#include "reference.hpp"

namespace {

// On this one of the emulator's GPUs, 5 units fit in registers, 16 spill into shared memory, 35
// need a cluster, and 101 take the per-step path in fp32.
constexpr int kSmallGpu = 5;

void test_results(const Case& shape, bool half) {
  Network network(shape);
  Rows many(network, 19, 12), one(network, 1);
  rnnx_options options{};
  options.engine = "cuda";
  options.device = kSmallGpu;
  const char* precision = half ? "fp16" : "fp32";
  rnnx_model* model = nullptr;
  expect(!network.create(options, &model, precision), "creates " + network.description);
  const double tolerance = half ? 1e-2 : 1e-5;
  bool other = false;
  std::thread caller([&] { other = one.run_matches(model, tolerance); });
  const bool own = many.run_matches(model, tolerance);
  caller.join();
  expect(own && other, precision + (" matches on " + network.description));
  rnnx_model_free(model);
}

}  // namespace

int main(int count, char**) {
  test_results({"lstm", "sum", "attention", 16, 2, 1, 23, 4, false}, false);
  size_t n = 0;
  for (const char* cell : {"lstm", "gru"}) {
    for (const char* head : {"attention", "final", "steps"}) {
      for (const size_t hidden : {5, 16, 35, 101}) {
        if (count > 1) break;
        n += 1 + (hidden == 5);
        test_results({cell, n % 2 ? "sum" : "concat", head, hidden, n % 7 ? 2u : 1u, 1 + n % 3 / 2,
                      n % 4 < 2 ? 0u : 23u, n % 3 ? 19u : 0u, head[0] == 's' && n % 4 % 3 != 0},
                     head[0] == (cell[0] == 'l' ? 'f' : 's'));
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
