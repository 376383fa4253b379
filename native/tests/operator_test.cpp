// The operator's nodes without ONNX Runtime, for the sanitizers. Each tensor is an allocation of
// its exact size, which ONNX Runtime's arena would hide. The Python suite checks the values
// themselves.
#include <algorithm>
#include <thread>

#include "operator/node.hpp"
#include "reference.hpp"

namespace {

using namespace rnnx::ort;

// A test double for ONNX Runtime's side of a run.
struct HostDouble final : Host {
  float* output(Output which, std::span<const int64_t> shape) override {
    if (which >= wanted) return nullptr;
    size_t size = 1;
    for (const int64_t axis : shape) size *= size_t(axis);
    return (outputs[which] = Floats(size, NAN)).data();
  }

  void share(size_t count, void (*work)(void*, size_t), void* context) override {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < count; ++i) threads.emplace_back(work, context, i);
  }

  size_t wanted = 0;
  std::array<Floats, kOutputs> outputs;
};

void test_node(Settings settings, const rnnx::cpu::Kernels& kernels, int64_t units) {
  const bool lstm = settings.cell == "lstm", by_row = settings.input_axes == "bt";
  const int64_t gates = units * (lstm ? 4 : settings.cell.starts_with("gru") ? 3 : 1);
  const int64_t sides = settings.direction == "bidirectional" ? 2 : 1, features = 21, words = 5;
  const int64_t rows = 6, steps = 60, outer = by_row ? rows : steps, inner = by_row ? steps : rows;
  const std::vector<int32_t> lengths{31, 0, 60, 1, 59, 60};
  const std::vector<int64_t> ids(rows * steps, words - 1);
  std::array<std::vector<int64_t>, kInputs> shapes{{{outer, inner, features},
                                                    {sides, gates, features},
                                                    {sides, gates, units},
                                                    {sides, 2 * gates},
                                                    {rows},
                                                    {sides, rows, units},
                                                    {sides, rows, units},
                                                    {outer, inner}}};
  if (settings.embeds) shapes[kSteps] = {words, features};
  std::array<Floats, kInputs> values;
  Inputs inputs;
  for (size_t i = 0; i < kInputs; ++i) {
    size_t size = 1;
    for (const int64_t axis : shapes[i]) size *= size_t(axis);
    inputs[i] = {true, (values[i] = noise(size, 0.1f)).data(), shapes[i]};
  }
  inputs[kLengths].data = lengths.data();
  inputs[kIds].data = ids.data();
  values[kFirstHidden].back() = 1e4f;  // Integers leave this row's first step to fp32.

  HostDouble hosts[3];
  for (HostDouble& host : hosts) host.wanted = lstm ? 3 : 2;
  Node(settings, kernels, inputs).run(inputs, hosts[0]);
  settings.threads = 4;
  const Node shared(settings, kernels, inputs);
  std::thread other([&] { shared.run(inputs, hosts[1]); });
  shared.run(inputs, hosts[2]);
  other.join();
  // An element that was never written is NaN, and so equals nothing.
  expect(hosts[0].outputs == hosts[1].outputs && hosts[0].outputs == hosts[2].outputs,
         settings.cell + " in " + settings.arithmetic + " fills its outputs alike on any threads");
}

}  // namespace

int main() {
  const char* directions[] = {"forward", "reverse", "bidirectional"};
  const char* layouts[] = {"tb", "bt", "tdb", "tbd", "btd", "bdt", "dtb", "dbt"};
  size_t n = 0;
  for (const char* isa : {static_cast<const char*>(nullptr), "portable"}) {
    for (const char* cell : {"lstm", "gru", "gru-reset-first", "tanh", "relu"}) {
      for (const char* arithmetic : {"fp32", "int16", "equalized"}) {
        for (const int64_t units : {3, 67}) {
          ++n;
          test_node({cell, directions[n / 5 % 3], arithmetic, layouts[n / 4 % 2],
                     layouts[n / 2 % 8], n % 7 < 2},
                    rnnx::cpu::choose_kernels(isa), units);
        }
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
