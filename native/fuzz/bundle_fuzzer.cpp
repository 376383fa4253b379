// A libFuzzer target for the bundle reader, and for the code that trusts what the reader accepts.
//
// An input is a bundle's parts, separated by kSeparator: the manifest's fields, the header and the
// data of the references, model.onnx, the tokenizer, the header and the data of the weights, and
// the five other graphs. They are written with correct hashes, as a malicious bundle would be.
// seeds.py makes the first inputs.
#include <random>

#include "engines/padding.hpp"
#include "tests/sealing.hpp"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace {

using namespace rnnx;

constexpr std::string_view kSeparator = "\n~~~\n";

// A test double of a graph engine, whose buffers are exactly as large as the manifest says.
class NoGraph : public PaddingSession {
  using PaddingSession::PaddingSession;

  bool accepts(const SubBatch& sub_batch) const override { return sub_batch.rows <= 3; }

  std::byte* stage(size_t, size_t bytes) override { return buffers_.emplace_back(bytes).data(); }

  void execute(const SubBatch& sub_batch, std::span<const void*> outputs) override {
    buffers_.clear();
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = stage(i, Shape(manifest_.outputs[i], sub_batch).bytes);
    }
  }

  std::vector<std::vector<std::byte>> buffers_;
};

void run_padded(const Bundle& bundle) {
  NoGraph graph(bundle.manifest);
  for (const Probe& probe : bundle.probes) {
    Call call(bundle.manifest);
    call.bind_inputs(probe.rows, probe.inputs);
    std::vector<std::vector<std::byte>> results;
    for (const Spec& spec : bundle.manifest.outputs) {
      results.emplace_back(call.items(spec) * spec.item * width_of(spec.dtype));
      call.outputs[results.size() - 1] = results.back().data();
    }
    graph.run(call);
  }
}

// Rows padded to thousands of steps are valid, and would only slow the search.
bool is_quick(const Manifest& manifest) {
  return std::ranges::all_of(manifest.outputs, [&](const Spec& spec) {
    return manifest.pad_to <= 64 && spec.steps_for(manifest.pad_to) <= 64 && spec.item <= 4096;
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string_view left(reinterpret_cast<const char*>(data), size);
  std::string parts[12];
  for (std::string& part : parts) {
    part = left.substr(0, left.find(kSeparator));
    left.remove_prefix(std::min(left.size(), part.size() + kSeparator.size()));
  }
  // With no header, the data is the whole file, length and all.
  const auto tensors = [&](size_t at) {
    return parts[at].empty() ? parts[at + 1] : safetensors(parts[at], parts[at + 1]);
  };
  Files files{{kReference, tensors(1)}, {kGraph, parts[3]}};
  if (!parts[4].empty()) files[kTokenizer] = parts[4];
  if (!parts[6].empty()) files[kWeights] = tensors(5);
  const std::string* part = &parts[7];
  for (const std::string& name :
       {std::string(kLoweredGraph), std::string(kKernelGraph), stream_graph(kGraph),
        stream_graph(kLoweredGraph), stream_graph(kKernelGraph)}) {
    if (!part->empty()) files[name] = *part;
    ++part;
  }
  static const Folder folder;
  const char* path = folder.seal(parts[0], files);

  try {  // Any other exception is a finding.
    const Bundle bundle(path);
    if (!is_quick(bundle.manifest)) return 0;
    run_padded(bundle);
    for (const Manifest& form : {bundle.manifest, bundle.manifest.for_streams()}) {
      bundle.graph(form.kernels ? kKernelGraph : kGraph, form);
    }
    if (!bundle.network) return 0;
  } catch (const Error& error) {
    if (error.status != RNNX_INVALID_MODEL) std::abort();
    return 0;
  }
  const rnnx_options options{sizeof options, "cpu", nullptr, "portable", 1, 0, nullptr};
  rnnx_model* model = nullptr;
  const rnnx_status status = rnnx_model_open(path, &options, &model);
  if (status != RNNX_OK && status != RNNX_CHECK_FAILED) std::abort();
  rnnx_stream* stream = nullptr;  // The first stream checks the model's references in chunks.
  if (model && rnnx_stream_create(model, &stream) == RNNX_OK) rnnx_stream_free(stream);
  rnnx_model_free(model);
  return 0;
}

// Most byte mutations only break the JSON, so half of the time this replaces a whole value.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  static const char* const kValues[] = {"0",
                                        "1",
                                        "2",
                                        "3",
                                        "4",
                                        "5",
                                        "16",
                                        "-1",
                                        "0.5",
                                        "1e39",
                                        "16777216",
                                        "268435456",
                                        "2147483648",
                                        "4294967296",
                                        "9223372036854775807",
                                        "18446744073709551615",
                                        "null",
                                        "true",
                                        "false",
                                        "[]",
                                        "{}",
                                        "[1,1,2,0]",
                                        "[3,-1,1,-2]",
                                        "\"\"",
                                        "\"int8\"",
                                        "\"fp16\"",
                                        "\"int64\"",
                                        "\"bool\"",
                                        "\"row\"",
                                        "\"mask\"",
                                        "\"steps\"",
                                        "\"final\"",
                                        "\"concat\"",
                                        "\"../x\""};
  std::minstd_rand random(seed);
  std::string text(reinterpret_cast<const char*>(data), size);
  const auto any_value = [&]() -> std::pair<size_t, size_t> {
    const size_t before = text.find_first_of(":,[", random() % (size + 1));
    const size_t end = before == text.npos ? before : text.find_first_of(":,]}", before + 1);
    if (end == text.npos || text[end] == ':' || text[before + 1] == '[') return {};
    return {before + 1, end - before - 1};
  };
  if (random() % 2) return LLVMFuzzerMutate(data, size, room);
  for (int attempt = 0; attempt < 8; ++attempt) {
    const auto [start, length] = any_value();
    if (!length) continue;
    const auto [other, other_length] = any_value();
    text.replace(start, length,
                 other_length && random() % 2 ? text.substr(other, other_length)
                                              : kValues[random() % std::size(kValues)]);
    break;
  }
  return text.copy(reinterpret_cast<char*>(data), room);
}
