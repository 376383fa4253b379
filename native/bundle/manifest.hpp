// Parses and validates manifest.json, so that other code can trust it. See docs/bundle.md.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bundle/dtype.hpp"
#include "bundle/network.hpp"

namespace rnnx {

// These limits keep a row's size in bytes far from overflowing size_t.
constexpr size_t kMostRank = 8, kMostAxes = 8;
constexpr int64_t kLargestItem = 1 << 28, kLongestRow = 1 << 25;

// Export overwrites a folder only if its manifest is valid, so this remedy names a new folder.
constexpr char kManifestRemedy[] = "; copy the bundle again, or export it to a new folder";

enum class Role { step, row, lengths, mask };  // A recurrent state has the role `row`.

// An input or an output of the graph.
struct Spec {
  bool derived() const { return role == Role::lengths || role == Role::mask; }
  bool keeps_length() const { return scale == 1 && stride == 1 && shift + offset == 0; }

  // Returns this tensor's length in steps for an input of the given length.
  int64_t steps_for(int64_t length) const {
    const int64_t shifted = length + shift;
    return scale * (shifted / stride - (shifted % stride < 0)) + offset;
  }

  std::string name;
  Role role = Role::row;
  rnnx_dtype dtype = RNNX_FLOAT32;
  std::vector<int64_t> shape;  // 0 stands for a dynamic axis.
  size_t batch_axis = 0;
  std::optional<size_t> time_axis;
  size_t axis = 0;  // The index in Manifest::axes of the time axis that it has or measures.
  size_t item = 1;  // The elements of one step, or of one row.
  int64_t vocabulary = 0;
  double pad_value = 0;  // This is set for inputs only.
  bool ends_rows = false;
  int64_t scale = 1, shift = 0, stride = 1, offset = 0;
};

struct Fingerprint {
  size_t bytes;
  std::string sha256;
};

struct Reference {
  std::string name;
  double rtol;
  std::vector<double> atol;  // For each output.
};

// The last input of a kernel graph that takes lengths: int32, with one length for each row.
constexpr char kKernelLengths[] = "rnnx.lengths";

// Describes the graph in which our own operator stands in for recurrent nodes.
struct KernelGraph {
  bool lengths = false;  // It takes kKernelLengths, and then ignores padding.
  size_t layers = 0;     // How many nodes were replaced.
};

// How a model carries its state from one chunk to the next. Every state starts as zeros.
struct Streaming {
  // A state's input, and the output that gives its next value, as indices in for_streams().
  struct State {
    size_t input, output;
  };

  std::vector<State> states;
  // The states that the model itself lacks. If there are any, streams have their own graphs.
  std::vector<Spec> lifted_inputs, lifted_outputs;
  int64_t frame = 1;  // A chunk's length must be a multiple of this.
  bool ignores_padding = false;
  std::optional<KernelGraph> kernels;
};

struct Manifest {
  // Returns the manifest of the graphs that streams run, in which every state is a tensor.
  Manifest for_streams() const;

  // Returns the largest magnitude that a float input may have.
  float largest() const { return precision == "fp16" ? 65504 : kLargestFeature; }

  std::string model, precision;
  std::vector<Spec> inputs, outputs;
  std::vector<std::string> axes;  // It is empty if the model takes one step a call.
  int64_t max_batch = 0, min_length = 1, max_length = 0;
  bool ignores_padding = true;
  int64_t pad_to = 0;
  std::vector<std::string> labels;
  std::string network;  // The description as JSON, or empty if the bundle has none.
  std::optional<KernelGraph> kernels;
  std::optional<Streaming> stream;
  bool has_lifted_states = false;  // It came from for_streams(), and has graphs of its own.
  std::map<std::string, std::string> obstacles;
  std::vector<Reference> references;
  std::map<std::string, Fingerprint> files;
};

inline bool is_precision(std::string_view name) {
  return name == "fp32" || name == "fp16" || name == "int8";
}

// Throws Malformed, or an Error if the problem has a remedy of its own.
Manifest parse_manifest(std::string_view bytes);

}  // namespace rnnx
