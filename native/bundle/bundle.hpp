// Reads and validates a bundle. Python opens bundles through this class too.
#pragma once

#include <mutex>

#include "bundle/file.hpp"
#include "bundle/manifest.hpp"
#include "bundle/network.hpp"
#include "bundle/safetensors.hpp"

namespace rnnx {

constexpr char kManifest[] = "manifest.json", kGraph[] = "model.onnx",
               kWeights[] = "weights.safetensors", kReference[] = "reference.safetensors",
               kTokenizer[] = "tokenizer.json", kLoweredGraph[] = "tensorrt.onnx",
               kKernelGraph[] = "kernels.onnx";
constexpr int64_t kLargestFile = int64_t{1} << 32;

// Returns the name of a graph's counterpart that takes and gives the states that export lifted.
inline std::string stream_graph(const std::string& graph) {
  return graph == kGraph ? "stream.onnx" : "stream-" + graph;
}

// A stored reference input, and the outputs that the PyTorch module gave for it.
struct Probe {
  int64_t rows = 0;
  std::vector<rnnx_input> inputs;
  std::vector<const Stored*> outputs;  // In the manifest's order.
};

// Only bytes that matched their hash leave a bundle, so a later change on disk cannot reach an
// engine. Threads may share it.
class Bundle {
 public:
  explicit Bundle(const std::string& folder);

  // Returns a file's verified contents, or null if the bundle has no such file. A large graph is
  // read and hashed again on first use, and this throws if it has been overwritten in the meantime.
  std::shared_ptr<const Bytes> file(const std::string& name) const;

  // Returns kGraph or kKernelGraph with its weights, for `manifest` or manifest.for_streams().
  std::shared_ptr<const Bytes> graph(const std::string& name, const Manifest& form) const;

  Manifest manifest;
  Tensors weights, stored;
  std::optional<Network> network;
  std::vector<Probe> probes;  // One for each of the manifest's references.

 private:
  void add_file(const std::string& name);

  std::string folder_;
  mutable std::mutex lock_;  // Guards files_.
  mutable std::map<std::string, std::shared_ptr<const Bytes>> files_;
  // The graphs that were verified but not kept. They stay open, so they survive a move or deletion.
  std::map<std::string, std::unique_ptr<const File>> deferred_;
};

}  // namespace rnnx
