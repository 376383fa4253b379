// The C API against a plain double-precision implementation, on every instruction set here.
// It runs under the sanitizers and under emulation, where the Python suite cannot.
#include <set>
#include <thread>

#include "reference.hpp"

namespace {

rnnx_options on_cpu(const char* isa, int threads = 1) {
  rnnx_options options{};
  options.cpu_isa = isa;
  options.threads = threads;
  return options;
}

void test_results(const Case& shape, const std::vector<const char*>& isas, bool brief) {
  Network network(shape);
  // Small layers cost little, and they cover several blocks and long rows for all.
  const bool whole = !brief || shape.hidden < 16;
  const size_t rows = whole ? 60 : shape.hidden < 100 ? 14 : 7;
  Rows many(network, rows, whole ? 110 : 9), one(network, 1), few(network, whole ? 4 : 2);
  Network in_int16 = network;
  in_int16.description.insert(1, R"("quantization": "int16", )");
  for (const char* isa : isas) {
    rnnx_model* model = nullptr;
    expect(!network.create(on_cpu(isa, 3), &model), "creates " + network.description);
    bool other = false;
    std::thread caller([&] { other = one.run_matches(model); });
    const bool own = many.run_matches(model) && few.run_matches(model);
    caller.join();
    expect(own && other, isa + (" matches on " + network.description));
    rnnx_model_free(model);

    network.create(on_cpu(isa, 3), &model, "int8");
    expect(many.run_matches(model, 5e-2), isa + (" matches in int8 on " + network.description));
    rnnx_model_free(model);

    in_int16.create(on_cpu(isa, 3), &model, "fp16");
    expect(few.run_matches(model, 2e-3), isa + (" matches in int16 on " + network.description));
    rnnx_model_free(model);
  }
}

void test_refusals() {
  Network network({"lstm", "sum", "attention", 4, 2, 1, 10, 3, false});
  rnnx_model* model = nullptr;
  rnnx_session* session = nullptr;
  network.create({}, &model);
  rnnx_session_create(model, &session);
  rnnx_model_free(model);  // The session keeps it alive.

  float scores[6];
  const auto run = [&](std::vector<int32_t> ids, std::vector<int64_t> offsets, int64_t room = 6,
                       const char* name = "out") {
    const rnnx_input in{"in", RNNX_INT32, ids.data(), int64_t(ids.size()), offsets.data()};
    const rnnx_output out{name, RNNX_FLOAT32, scores, room, nullptr};
    return rnnx_session_run(session, int64_t(offsets.size() - 1), &in, 1, &out, 1);
  };
  expect_refusal(run({1, 10}, {0, 1, 2}), RNNX_INVALID_ARGUMENT, "row 1: token id 10");
  expect_refusal(run({-1, 1}, {0, 1, 2}), RNNX_INVALID_ARGUMENT, "row 0: token id -1");
  expect_refusal(run({1, 2}, {0, 2, 2}), RNNX_INVALID_ARGUMENT, "row 1: the sequence is empty");
  expect_refusal(run({1, 2}, {0, 1, 3}), RNNX_INVALID_ARGUMENT, "'in' needs");
  expect_refusal(run({1, 2}, {0, 1, INT64_MAX}), RNNX_INVALID_ARGUMENT, "row 1: its length");
  expect_refusal(run({1, 2}, {1, 2}), RNNX_INVALID_ARGUMENT, "offsets, from 0");
  expect_refusal(run({1, 2}, {0, 1, 2}, 5), RNNX_INVALID_ARGUMENT, "'out' needs 2 x 3");
  expect_refusal(run({1}, {0, 1}, 6, "other"), RNNX_INVALID_ARGUMENT, "no output 'other'");
  expect(!run({}, {0}) && !run({1, 2}, {0, 1, 2}), "runs on after refusals");
  int32_t id = 1;
  int64_t offsets[] = {0, 1};
  const rnnx_input in{"in", RNNX_INT32, &id, 1, offsets};
  expect_refusal(rnnx_session_enqueue(session, 1, &in, 1, nullptr, 0, 0, nullptr),
                 RNNX_INVALID_ARGUMENT, "only the engine 'cuda'");
  rnnx_session_free(session);

  rnnx_options options{};
  options.engine = "tpu";
  expect_refusal(network.create(options, &model), RNNX_INVALID_ARGUMENT, "no engine 'tpu'");
  options.engine = "cuda";
  expect_refusal(network.create(options, &model, "int8"), RNNX_UNAVAILABLE, "cannot run int8");
  expect_refusal(network.create({}, &model, "fp4"), RNNX_INVALID_ARGUMENT, "no precision 'fp4'");
  expect_refusal(rnnx_session_create(nullptr, &session), RNNX_INVALID_ARGUMENT, "model must not");
  expect_refusal(network.create(on_cpu("mmx"), &model), RNNX_UNAVAILABLE, "'mmx'");
  network.description.insert(1, R"("quantization": "int16", )");
  expect_refusal(network.create({}, &model, "int8"), RNNX_INVALID_MODEL, "int8 cannot use");
  network.weights["linear.bias"].pop_back();
  expect_refusal(network.create({}, &model), RNNX_INVALID_MODEL, "'linear.bias' must be 3");
  network.weights.erase("embedding");
  expect_refusal(network.create({}, &model), RNNX_INVALID_MODEL, "'embedding' is missing");
  network.description.pop_back();
  expect_refusal(network.create({}, &model), RNNX_INVALID_MODEL, "cannot be read");
}

}  // namespace

// With the argument "best", only the best instruction set is tested. With "brief", large layers get
// few rows and steps, which suits an emulator.
int main(int count, char** arguments) {
  const std::set<std::string> given(arguments + 1, arguments + count);
  const bool only_best = given.contains("best"), brief = given.contains("brief");
  std::vector<const char*> isas;
  for (const char* isa : {"avx512-vnni", "avx512", "avx2-vnni", "avx2", "portable"}) {
    rnnx_model* model = nullptr;
    if (Network({"gru", "sum", "final", 1, 1, 1, 0, 0, false}).create(on_cpu(isa), &model))
      continue;
    std::printf("instruction set: %s\n", rnnx_model_get_info(model)->target);
    isas.push_back(isa);
    rnnx_model_free(model);
    if (only_best) break;
  }
  size_t n = 0;
  for (const char* cell : {"lstm", "gru"}) {
    for (const char* head : {"attention", "final", "steps"}) {
      for (const size_t hidden : {1, 5, 16, 35, 101}) {
        ++n;
        if (brief && hidden > 100 && head[0] == 'f') continue;
        test_results({cell, n % 2 ? "sum" : "concat", head, hidden, n % 7 ? 2u : 1u, 1 + n % 3,
                      n % 4 < 2 ? 0u : 23u, n % 3 ? 19u : 0u, head[0] == 's' && n % 4 % 3 != 0},
                     isas, brief);
      }
    }
  }
  test_results({"lstm", "sum", "attention", 200, 2, 1, 23, 4, false}, isas, brief);
  test_results({"gru", "sum", "steps", 513, 1, 1, 0, 4, false}, isas, brief);
  test_refusals();
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
