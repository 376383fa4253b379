// What `cpu` and `cuda` have in common. fused.hpp makes an Adapter of either.
#pragma once

#include <memory>
#include <string>

#include "src/batch.hpp"
#include "src/error.hpp"

namespace rnnx {

[[noreturn]] inline void refuse_device_memory() {
  fail(RNNX_INVALID_ARGUMENT, "only the engine 'cuda' takes device memory; call rnnx_session_run");
}

// Serves one thread at a time, and does not outlive its engine.
class Session {
 public:
  virtual ~Session() = default;

  virtual void run(const Batch& batch) = 0;

  // For a batch on a GPU, whose values nobody has checked yet.
  virtual void enqueue(const Batch&, void* /* stream */) { refuse_device_memory(); }
  virtual void wait() {}
};

// A network, ready to run. Immutable once made.
struct Engine {
  explicit Engine(const Signature& from) : signature(from) {}
  virtual ~Engine() = default;

  virtual std::unique_ptr<Session> open_session() const = 0;

  const Signature signature;
  std::string target;
};

}  // namespace rnnx
