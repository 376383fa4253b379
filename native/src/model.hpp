// What an rnnx_model handle holds: a manifest, the engine chosen for it, and its rnnx_model_info.
#pragma once

#include <deque>
#include <functional>

#include "engines/streams.hpp"

namespace rnnx {

// Threads may share a Model.
class Model {
 public:
  // Opens the first engine that the options allow and that passes the reference check.
  Model(std::shared_ptr<const Bundle> bundle, const rnnx_options& options);
  // Opens a fused engine on a bare network, with no reference check.
  Model(const Network& network, const std::string& precision, const rnnx_options& options);
  Model(const Model&) = delete;

  // Returns the form of the model's streams, or throws with the reason why it has none.
  const StreamForm& stream_form() const;

  // Returns the engine that runs streams. The first call may open and check a second engine.
  const Engine& stream_engine() const;

  Manifest manifest;
  std::unique_ptr<const Engine> engine;
  bool fused = false;  // The engine's own sessions can push.
  rnnx_model_info info{};

 private:
  void describe(const char* engine_name);

  std::optional<StreamForm> stream_form_;
  mutable std::mutex opening_;  // Guards the next two.
  // This is set while the streams' own graph has yet to be opened. It holds on to the bundle.
  mutable std::function<std::unique_ptr<const Engine>()> open_for_streams_;
  mutable std::unique_ptr<const Engine> stream_engine_;

  // These own the memory that `info` points to.
  std::string passed_over_, cannot_stream_;
  std::shared_ptr<const Bytes> tokenizer_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<rnnx_tensor_info> tensors_;
  std::vector<const rnnx_tensor_info*> inputs_, outputs_, states_;
  std::vector<const char*> labels_;
};

}  // namespace rnnx
