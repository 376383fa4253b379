// The interface that every engine implements. A new engine declares its `open_` function here and
// adds a line to the table in src/model.cpp.
#pragma once

#include "bundle/bundle.hpp"
#include "bundle/call.hpp"
#include "bundle/error.hpp"

namespace rnnx {

using Streams = std::span<rnnx_stream* const>;

// One caller's working memory. It serves one thread at a time, and must not outlive its engine.
class Session {
 public:
  virtual ~Session() = default;

  virtual void run(const Call& call) = 0;

  // Runs row i of a call as the next chunk of stream i. A failure leaves the streams as they were.
  virtual void push(const Call&, Streams) { fail(RNNX_INTERNAL, "this session carries no states"); }

  // Queues a batch that is in GPU memory. Its values have not been validated yet.
  virtual void enqueue(const Call&, void* /* stream */) {
    fail(RNNX_INVALID_ARGUMENT,
         "only the engine 'cuda' takes device memory; call rnnx_session_run");
  }
  virtual void wait() {}
};

// A session and the batch size that together reach one set of an engine's kernels.
struct CodePath {
  std::unique_ptr<Session> session;
  size_t least_rows = 1;
};

// A model that is ready to run. Threads may share it.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::unique_ptr<Session> open_session() const = 0;

  // Returns every code path that the reference check must cover.
  virtual std::vector<CodePath> paths() const {
    std::vector<CodePath> one;
    one.push_back({open_session()});
    return one;
  }

  std::string target;   // What the engine runs on, such as "avx2".
  std::string warning;  // If this is set, why the engine runs in a slower way than it could.
};

// The engine may keep a reference to the manifest, but not to the bundle.
using OpenEngine = std::unique_ptr<const Engine>(const Manifest&, const Bundle&,
                                                 const rnnx_options&);
OpenEngine open_cpu, open_cuda, open_ort, open_trt;

}  // namespace rnnx
