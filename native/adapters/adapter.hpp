// What the C interface needs of an engine. Each is a function here and a line in src/model.cpp.
#pragma once

#include "src/bundle.hpp"
#include "src/call.hpp"
#include "src/engine.hpp"

namespace rnnx {

// Serves one thread at a time, and does not outlive its adapter.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual void run(const Call& call) = 0;

  // For a batch on a GPU, whose values nobody has checked yet.
  virtual void enqueue(const Call&, void* /* stream */) { refuse_device_memory(); }
  virtual void wait() {}
};

// A way in which an engine may run a batch, for the reference check.
struct Path {
  std::unique_ptr<Runner> runner;
  size_t least_rows = 1;
};

// Threads share it.
class Adapter {
 public:
  virtual ~Adapter() = default;

  virtual std::unique_ptr<Runner> runner() const = 0;

  virtual std::vector<Path> paths() const {
    std::vector<Path> one;
    one.push_back({runner()});
    return one;
  }

  std::string target;
};

// The manifest outlives the adapter, and the bundle does not.
using OpenAdapter = std::unique_ptr<const Adapter>(const Manifest&, const Bundle&,
                                                   const rnnx_options&);

namespace adapters {
OpenAdapter open_cpu, open_cuda, open_ort, open_trt;
}

}  // namespace rnnx
