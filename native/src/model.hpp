// A manifest on an engine: choosing the engine, checking it, and what a caller may ask of it.
#pragma once

#include <deque>

#include "adapters/adapter.hpp"

namespace rnnx {

// Immutable once made.
class Model {
 public:
  Model(Bundle&& bundle, const rnnx_options& options);
  Model(const char* description, const char* precision, std::span<const rnnx_input> weights,
        const rnnx_options& options);
  Model(const Model&) = delete;

  Manifest manifest;
  std::unique_ptr<const Adapter> adapter;
  rnnx_model_info info{};

 private:
  void describe(const char* engine);

  // What `info` points to.
  std::string passed_over_;
  Bytes tokenizer_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<rnnx_tensor_info> tensors_;
  std::vector<const rnnx_tensor_info*> inputs_, outputs_;
  std::vector<const char*> labels_;
};

}  // namespace rnnx
