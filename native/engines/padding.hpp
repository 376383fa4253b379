// Runs a ragged batch on an engine that executes the ONNX graph. It sorts the rows, splits them
// into padded sub-batches, and puts the outputs back in the caller's order.
#pragma once

#include "engines/engine.hpp"

namespace rnnx {

using Steps = std::array<int64_t, kMostAxes>;  // A length for each time axis.

// Rows that run together, padded to these lengths.
struct SubBatch {
  size_t rows = 0;
  Steps steps{};
  bool padded = false;  // Whether the rows differ in length.
};

// A tensor's shape in one sub-batch, in the graph's axis order.
struct Shape {
  Shape(const Spec& spec, const SubBatch& sub_batch);

  // Throws unless the shape that the graph produced is this one.
  void require(const Spec& spec, std::span<const int64_t> actual) const;

  std::array<int64_t, kMostRank> sizes{};
  size_t rank, elements = 1, bytes;
};

class PaddingSession : public Session {
 public:
  explicit PaddingSession(const Manifest& manifest)
      : manifest_(manifest), results_(manifest.outputs.size()), starts_(manifest.outputs.size()) {}

  void run(const Call& call) final;

 protected:
  // Returns whether the sub-batch suits one run of the graph. A single row always runs.
  virtual bool accepts(const SubBatch& sub_batch) const = 0;

  // Returns a host buffer to fill with one of the manifest's inputs.
  virtual std::byte* stage(size_t input, size_t bytes) = 0;

  // Runs the staged inputs and checks the outputs' shapes. It sets `outputs` to host addresses that
  // stay valid until the next run.
  virtual void execute(const SubBatch& sub_batch, std::span<const void*> outputs) = 0;

  // Returns whether the call that is running asked for one of the manifest's outputs.
  bool wanted(size_t output) const { return destinations_[output]; }

  // It may have lengths or masks after the inputs of a call's own manifest.
  const Manifest& manifest_;

 private:
  SubBatch gather(const Call& call, std::span<const size_t> rows) const;
  void pad(const Call& call, size_t input, const SubBatch& sub_batch, const size_t* rows);
  void collect(const Call& call, size_t output, const SubBatch& sub_batch, const size_t* rows);

  std::span<void* const> destinations_;
  std::vector<size_t> order_;
  std::vector<const void*> results_;
  std::vector<std::vector<size_t>> starts_;  // For each output, each row's first item.
};

}  // namespace rnnx
