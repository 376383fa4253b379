// soak_test BUNDLE RUNS [ENGINE]: eight threads on one model must give one thread's answers, to the
// bit, with flat memory. On `cpu`, a warmed-up session must not allocate at all, and no
// push may allocate or lock, not even the first.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <fstream>
#include <thread>

#include "reference.hpp"
#include "rnnx/rnnx.hpp"

namespace {

constexpr size_t kThreads = 8, kBatches = 64;
std::atomic<size_t> allocations = 0, locks = 0;

}  // namespace

// The sanitizers have allocators of their own, which also hold on to freed memory.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kCounting = false;
#else
constexpr bool kCounting = true;
extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t),
    *__libc_memalign(size_t, size_t);
#pragma GCC visibility push(default)
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return ++allocations, __libc_realloc(old, size); }
void* aligned_alloc(size_t unit, size_t size) { return ++allocations, __libc_memalign(unit, size); }
int pthread_mutex_lock(pthread_mutex_t* mutex) {
  using Lock = int(pthread_mutex_t*);
  static const auto real = reinterpret_cast<Lock*>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  return ++locks, real(mutex);
}
#pragma GCC visibility pop
}
#endif

namespace {

long resident_kib() {
  long size = 0, pages = 0;
  std::ifstream("/proc/self/statm") >> size >> pages;
  return pages * sysconf(_SC_PAGESIZE) / 1024;
}

struct Example {
  Example(const rnnx_model_info& info, rnnx::Session& session) : name(info.inputs[0]->name) {
    for (size_t rows = 1 + random_bits() % 3; rows--;) {
      offsets.push_back(offsets.back() + 1 + int64_t(random_bits() % 16));
    }
    for (ids.resize(size_t(offsets.back())); int32_t& id : ids) {
      id = int32_t(random_bits() % size_t(info.inputs[0]->vocabulary));
    }
    session.run(offsets.size() - 1, {{name, ids, offsets}}, alone);
  }

  bool repeats(rnnx::Session& session, rnnx::Outputs& got) const {
    session.run(offsets.size() - 1, {{name, ids, offsets}}, got);
    return std::equal(got.begin(), got.end(), alone.begin(), alone.end(), [](auto& a, auto& b) {
      return a.size() == b.size() &&
             !std::memcmp(a.template data<float>(), b.template data<float>(), 4 * a.size());
    });
  }

  const char* name;
  std::vector<int32_t> ids;
  std::vector<int64_t> offsets{0};
  rnnx::Outputs alone;
};

void soak(const char* folder, size_t runs, const char* engine) {
  rnnx::Options options;
  options.engine = engine;
  const rnnx::Model model(folder, options);
  rnnx::Session only(model);
  std::vector<Example> examples;
  while (examples.size() < kBatches) examples.emplace_back(model.info(), only);

  std::atomic<size_t> right = 0;
  std::barrier meeting(kThreads + 1);
  std::vector<std::jthread> threads;
  for (size_t t = 0; t < kThreads; ++t) {
    threads.emplace_back([&, t] {
      rnnx::Session session(model);
      rnnx::Outputs got;
      for (const Example& example : examples) example.repeats(session, got);
      meeting.arrive_and_wait(), meeting.arrive_and_wait();
      for (size_t i = t; i < runs; i += kThreads) {
        right += examples[i * 37 % 1009 % kBatches].repeats(session, got);
      }
      meeting.arrive_and_wait(), meeting.arrive_and_wait();
    });
  }
  meeting.arrive_and_wait();
  const long before = resident_kib();
  const size_t warm = allocations;
  meeting.arrive_and_wait(), meeting.arrive_and_wait();
  const size_t since = allocations - warm;
  const long after = resident_kib();
  meeting.arrive_and_wait();

  std::printf("%s: %zu of %zu runs repeated one thread's bits\n", engine, size_t(right), runs);
  expect(right == runs, "every run gives one thread's answer");
  if (!kCounting) return;
  std::printf("resident: %ld KiB, then %ld; allocations: %zu\n", before, after, since);
  expect(after - before < 1024, "memory is flat");
  expect(warm && (!since || std::strcmp(engine, "cpu")), "warmed-up sessions do not allocate");
}

// After one run of a batch, later runs must not allocate, however the threads divide the work.
void test_one_run_warms_up(const Case& shape, const char* precision, int threads) {
  Network network(shape);
  rnnx_options options{};
  options.threads = threads;
  rnnx_model* model = nullptr;
  rnnx_session* session = nullptr;
  network.create(options, &model, precision);
  rnnx_session_create(model, &session);
  for (const size_t count : {4, 130}) {
    Rows rows(network, count, 60);
    Floats out(rows.out.size());
    const rnnx_input input = rows.input();
    const rnnx_output output{"out", RNNX_FLOAT32, out.data(), int64_t(out.size()), nullptr};
    rnnx_status status = rnnx_session_run(session, int64_t(count), &input, 1, &output, 1);
    const size_t warm = allocations;
    for (int i = 0; i < 8; ++i)
      status |= rnnx_session_run(session, int64_t(count), &input, 1, &output, 1);
    const size_t since = allocations - warm;
    expect(!status && !since, "does not allocate on " + network.description);
  }
  rnnx_session_free(session);
  rnnx_model_free(model);
}

// Pushes each row in two chunks, and compares the joined outputs with the whole row's reference.
// The rows are more, and one is longer, than the kernels take at once.
void test_pushes(const Case& shape, const char* precision, int threads, double tolerance) {
  Network network(shape);
  rnnx_options options{};
  options.threads = threads;
  rnnx_model* model = nullptr;
  rnnx_session* session = nullptr;
  rnnx_status status = network.create(options, &model, precision);
  status |= rnnx_session_create(model, &session);
  const Rows rows(network, 300, 2500);
  std::vector<rnnx_stream*> all(rows.offsets.size() - 1);
  for (rnnx_stream*& stream : all) status |= rnnx_stream_create(model, &stream);
  std::vector<char> saved(rnnx_model_get_info(model)->state_bytes);
  const bool per_step = network.head == "steps";
  Floats joined(rows.out.size());
  size_t spent = 0;
  for (const bool second : {false, true}) {
    std::vector<rnnx_stream*> streams;
    std::vector<int64_t> offsets{0}, ids, targets;
    Floats x;
    for (size_t row = 0; row < all.size(); ++row) {
      const int64_t start = rows.offsets[row], end = rows.offsets[row + 1];
      const int64_t cut = start + (end - start) / 3, from = second ? cut : start;
      const int64_t to = second ? end : cut;
      if (from == to) continue;
      streams.push_back(all[row]);
      offsets.push_back(offsets.back() + to - from);
      x.insert(x.end(), rows.x.begin() + from * 7, rows.x.begin() + to * 7);
      for (int64_t step = from; step < to; ++step) {
        if (network.vocabulary) ids.push_back(rows.ids[size_t(step)]);
        if (per_step) targets.push_back(step);
      }
      if (!per_step) targets.push_back(int64_t(row));
    }
    Floats out(targets.size() * network.width);
    rnnx_input input{"in", RNNX_FLOAT32, x.data(), int64_t(x.size()), offsets.data()};
    if (network.vocabulary) {
      input = {"in", RNNX_INT64, ids.data(), int64_t(ids.size()), offsets.data()};
    }
    const rnnx_output output{"out", RNNX_FLOAT32, out.data(), int64_t(out.size()), nullptr};
    const size_t before = allocations + locks;
    status |=
        rnnx_session_push(session, int64_t(streams.size()), streams.data(), &input, 1, &output, 1);
    status |= rnnx_stream_save(all[3], saved.data(), saved.size());
    status |= rnnx_stream_reset(all[3]);
    spent += allocations + locks - before;
    status |= rnnx_stream_restore(all[3], saved.data(), saved.size());
    for (size_t i = 0; i < targets.size(); ++i) {
      std::copy_n(&out[i * network.width], network.width,
                  &joined[size_t(targets[i]) * network.width]);
    }
  }
  const auto near = [&](float got, double wanted) { return std::abs(got - wanted) <= tolerance; };
  expect(!status && std::ranges::equal(joined, rows.out, near), "pushes " + network.description);
  // Several threads wake each other through a mutex, which shows that the counters work.
  if (kCounting)
    expect(!spent == (threads == 1), "a push on one thread neither allocates nor locks");
  for (rnnx_stream* stream : all) rnnx_stream_free(stream);
  rnnx_session_free(session);
  rnnx_model_free(model);
}

// Two threads push the same step to one stream. Every push must either count or be refused whole.
void test_two_threads_on_one_stream() {
  Network network({"lstm", "concat", "final", 8, 1, 1, 0, 0, false});
  // With a forget gate of 1, the cell keeps a trace of every step, so that a lost one would show.
  for (const char* matrix : {".input.weight", ".recurrent.weight", ".input.bias"}) {
    std::ranges::fill(network.weights[Network::name(0, 0) + matrix], 0.f);
  }
  std::ranges::fill(network.weights[Network::name(0, 0) + ".recurrent.bias"], 30.f);
  rnnx_model* model = nullptr;
  rnnx_stream* stream = nullptr;
  network.create({}, &model);
  rnnx_stream_create(model, &stream);
  std::atomic<size_t> counted = 0, unexplained = 0;
  const auto push = [&] {
    rnnx_session* session = nullptr;
    rnnx_session_create(model, &session);
    const float step[7] = {};
    const int64_t offsets[] = {0, 1};
    const rnnx_input input{"in", RNNX_FLOAT32, step, 7, offsets};
    for (int i = 0; i < 2000; ++i) {
      if (!rnnx_session_push(session, 1, &stream, &input, 1, nullptr, 0)) {
        ++counted;
      } else if (!std::strstr(rnnx_last_error(), "in use by another thread")) {
        ++unexplained;
      }
    }
    rnnx_session_free(session);
  };
  std::thread other(push);
  push();
  other.join();
  float state[17];  // The hidden state, the cell state, and the flag that the stream has started.
  rnnx_stream_save(stream, state, sizeof state);
  expect(!unexplained && std::abs(state[8] - float(counted)) < 0.9f, "no push is lost or torn");
  rnnx_stream_free(stream);
  rnnx_model_free(model);
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3) return std::puts("usage: soak_test BUNDLE RUNS [ENGINE]"), 2;
  soak(arguments[1], std::stoul(arguments[2]), count > 3 ? arguments[3] : "cpu");
  for (const int threads : {1, 3, 4}) {
    if (!kCounting || count > 3) break;
    test_one_run_warms_up({"lstm", "sum", "attention", 100, 2, 1, 23, 4, false}, "fp32", threads);
    test_one_run_warms_up({"gru", "concat", "steps", 64, 2, 2, 0, 5, true}, "int8", threads);
    test_one_run_warms_up({"gru", "concat", "final", 512, 1, 1, 0, 0, false}, "fp32", threads);
  }
  if (count == 3) {
    test_pushes({"lstm", "concat", "steps", 40, 1, 2, 0, 5, true}, "fp32", 1, 1e-5);
    test_pushes({"gru", "concat", "final", 24, 1, 1, 23, 4, false}, "fp32", 1, 1e-5);
    test_pushes({"gru", "concat", "steps", 32, 1, 2, 23, 0, false}, "int8", 1, 0.1);
    test_pushes({"lstm", "concat", "final", 48, 1, 1, 23, 3, false}, "fp32", 3, 1e-5);
    test_two_threads_on_one_stream();
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
