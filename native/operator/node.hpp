// An ONNX LSTM, GRU or RNN node, computed by the CPU kernels. See docs/kernels-in-graphs.md.
// Everything that it is given comes from a graph, which may be damaged, so it is all checked.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cpu/session.hpp"

namespace rnnx::ort {

// The inputs are ONNX's, and then the ids. If there are ids, kSteps is their embedding table.
enum Input { kSteps, kW, kR, kBias, kLengths, kFirstHidden, kFirstCell, kIds, kInputs };
enum Output { kStates, kLastHidden, kLastCell, kOutputs };

struct Tensor {
  bool present = false;
  const void* data = nullptr;
  std::span<const int64_t> shape;
};

using Inputs = std::array<Tensor, kInputs>;

// A node's attributes, and the settings of its session.
struct Settings {
  std::string cell, direction, arithmetic;
  // The order of the leading axes, with a letter each for time, batch and direction. An output
  // with no axis for the direction has the two side by side in its last axis.
  std::string input_axes, output_axes;
  bool embeds = false;
  size_t threads = 1;
};

// The runtime's side of one run.
class Host {
 public:
  // Allocates an output, or returns null if the graph does not use it.
  virtual float* output(Output which, std::span<const int64_t> shape) = 0;

  // Calls work(context, i) for each i below `count`, on several threads if there are any.
  virtual void share(size_t count, void (*work)(void*, size_t), void* context) = 0;

 protected:
  ~Host() = default;
};

// One direction's packed weights, and the working memory of the runs that have ended.
class Pass {
 public:
  struct Workspace {
    explicit Workspace(const cpu::Model& model) : session(model, 1) {}
    cpu::Session session;
    std::vector<cpu::Sequence> rows;
    std::vector<float> states;
    std::vector<int32_t> ids;
  };

  Pass(const Network& network, const cpu::Kernels& kernels, std::string_view precision)
      : model_(network, kernels, precision, 1) {}
  ~Pass();

  // These take no lock, so a process that forks during a run can go on running.
  std::unique_ptr<Workspace> borrow() const;
  void give_back(std::unique_ptr<Workspace> workspace) const;

 private:
  const cpu::Model model_;
  mutable std::array<std::atomic<Workspace*>, 64> idle_{};
};

// Threads may share a node.
class Node {
 public:
  // Copies the weights among `inputs`, and reads no other input.
  Node(const Settings& settings, const cpu::Kernels& kernels, const Inputs& inputs);

  void run(const Inputs& inputs, Host& host) const;

 private:
  struct Run;

  void pack(const Inputs& inputs, const cpu::Kernels& kernels, size_t direction);
  void read_inputs(Run& run) const;
  void make_outputs(Run& run, Host& host) const;
  void run_rows(const Run& run, size_t direction, size_t first, size_t end) const;

  const Settings settings_;
  Cell cell_;
  int64_t directions_, hidden_, features_, vocabulary_ = 0;
  size_t multiplies_ = 0;  // For one step of one row, in one direction.
  std::vector<std::unique_ptr<const Pass>> passes_;
};

}  // namespace rnnx::ort
