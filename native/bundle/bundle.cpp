#include "bundle/bundle.hpp"

#include <filesystem>

#include "bundle/call.hpp"
#include "bundle/json.hpp"
#include "bundle/onnx.hpp"
#include "bundle/sha256.hpp"

namespace rnnx {
namespace {

namespace fs = std::filesystem;

constexpr char kRemedy[] = "; copy or export the bundle again";
constexpr size_t kLargestManifest = 64 << 20;
// This limit on the steps of all probes, padding included, bounds the reference check's time.
constexpr int64_t kMostReferenceSteps = 1 << 26;
// The fused engines do not need a graph, so one over this size is not kept in memory beside their
// weights. Smaller ones are not worth reading twice.
constexpr size_t kLargestKeptGraph = 16 << 20;

// A link may lead elsewhere in the folder, as on a Kubernetes volume, but not out of it.
File open_inside(const fs::path& folder, const std::string& name) {
  std::error_code unresolved;
  const fs::path real = fs::canonical(folder / name, unresolved);
  if (unresolved) return File(folder / name);  // Its constructor reports the cause.
  if (*real.lexically_relative(fs::canonical(folder)).begin() == "..") {
    fail(RNNX_INVALID_MODEL, name, " is a link that leads out of the bundle",
         "; copy the bundle with `cp -rL`");
  }
  return File(real);
}

Bytes read_manifest(const fs::path& folder) {
  const File file = open_inside(folder, kManifest);
  if (!file.exists()) {
    std::error_code absent;
    fail(RNNX_INVALID_MODEL,
         fs::is_directory(folder, absent) ? "manifest.json is missing" : "there is no such folder",
         "; give a bundle that `rnnx export` made");
  }
  if (file.size() > kLargestManifest) {
    fail(RNNX_INVALID_MODEL, kManifest, " is over ", kLargestManifest >> 20, " MiB",
         kManifestRemedy);
  }
  return file.read();
}

std::shared_ptr<const Bytes> read_verified(const File& file, const std::string& name,
                                           const Fingerprint& expected) {
  if (!file.exists()) fail(RNNX_INVALID_MODEL, name, " is missing", kRemedy);
  if (file.size() != expected.bytes) {
    fail(RNNX_INVALID_MODEL, name, " is truncated or altered: it has ", file.size(), " bytes, not ",
         expected.bytes, kRemedy);
  }
  auto bytes = std::make_shared<const Bytes>(file.read());
  if (sha256(*bytes) != expected.sha256) {
    fail(RNNX_INVALID_MODEL, name, " was altered: its hash does not match", kRemedy);
  }
  return bytes;
}

const Stored& find(const Tensors& stored, const std::string& name) {
  const auto found = stored.find(name);
  if (found == stored.end()) malformed("it has no '", name, "'");
  return found->second;
}

void require_shape(const Stored& tensor, const Spec& spec, size_t items) {
  std::vector<int64_t> shape{int64_t(items)};
  std::ranges::remove_copy(spec.shape, std::back_inserter(shape), 0);
  if (tensor.shape != shape) malformed("a probe's '", spec.name, "' has the wrong shape");
}

// Reads one probe, and validates its inputs as if a caller had passed them.
Probe read_probe(const Bundle& bundle, const std::string& prefix, Call& call) {
  const Manifest& manifest = bundle.manifest;
  Probe probe;
  for (const Spec& spec : manifest.inputs) {
    if (spec.derived()) continue;
    const Stored& tensor = find(bundle.stored, prefix + spec.name);
    probe.inputs.push_back(
        {spec.name.c_str(), tensor.dtype, tensor.values, int64_t(tensor.size), nullptr});
    if (manifest.axes.empty() && !tensor.shape.empty()) probe.rows = tensor.shape[0];
    if (spec.role != Role::step) continue;
    const Stored& offsets = find(bundle.stored, prefix + spec.name + "/offsets");
    const int64_t rows = int64_t(offsets.size) - 1;
    if (offsets.dtype != RNNX_INT64 || offsets.shape.size() != 1 || rows < 1 ||
        (probe.rows && rows != probe.rows)) {
      malformed("a probe's '", spec.name, "' has the wrong offsets");
    }
    probe.rows = rows;
    probe.inputs.back().offsets = offsets.as<int64_t>();
  }
  if (probe.rows < 1) malformed("a probe has no rows");
  call.bind_inputs(probe.rows, probe.inputs);
  call.check_values();
  for (const Spec& spec : manifest.inputs) {
    if (spec.derived()) continue;
    require_shape(find(bundle.stored, prefix + spec.name), spec, call.items(spec));
  }
  for (const Spec& spec : manifest.outputs) {
    probe.outputs.push_back(&find(bundle.stored, prefix + spec.name));
    require_shape(*probe.outputs.back(), spec, call.items(spec));
  }
  return probe;
}

void read_probes(Bundle& bundle) {
  const Manifest& manifest = bundle.manifest;
  Call call(manifest);
  int64_t steps = 0;
  try {
    for (size_t index = 0; index < manifest.references.size(); ++index) {
      const int64_t rows =
          bundle.probes.emplace_back(read_probe(bundle, join(index, "/"), call)).rows;
      const bool ragged = !manifest.pad_to && !manifest.axes.empty();
      steps += ragged ? call.offsets[0][rows] : rows * manifest.max_length;
      if (steps > kMostReferenceSteps) malformed("it has over ", kMostReferenceSteps, " steps");
    }
  } catch (const std::runtime_error& error) {
    fail(RNNX_INVALID_MODEL, kReference, " does not match the manifest (", error.what(),
         "); export the bundle again");
  }
}

// The kernels size their reads and writes by the network, while callers size their tensors by the
// manifest, so the two must agree.
void require_fit(const Manifest& manifest, const Signature& signature) {
  const auto require = [](bool fits, const Spec& spec) {
    if (!fits) malformed("the network does not fit the tensor '", spec.name, "'");
  };
  for (const Spec& spec : manifest.inputs) {
    if (spec.derived()) continue;
    require(spec.role == Role::step, spec);
    require(spec.name == signature.input && size_t(spec.vocabulary) == signature.vocabulary, spec);
    require(spec.vocabulary ? spec.item == 1
                            : spec.dtype == RNNX_FLOAT32 && spec.item == signature.input_size,
            spec);
  }
  for (const Spec& spec : manifest.outputs) {
    const bool main = spec.name == signature.output;
    require((main || spec.name == signature.attention) && spec.dtype == RNNX_FLOAT32, spec);
    require(spec.item == (main ? signature.output_size : 1) && spec.keeps_length(), spec);
    require((spec.role == Role::step) == (!main || signature.head == Head::steps), spec);
  }
}

void read_network(Bundle& bundle) try {
  std::vector<rnnx_input> weights;
  for (const auto& [name, tensor] : bundle.weights) {
    weights.push_back({name.c_str(), tensor.dtype, tensor.values, int64_t(tensor.size), nullptr});
  }
  bundle.network = parse_network(bundle.manifest.network.c_str(), weights);
  const Signature& signature = bundle.network->signature;
  require_fit(bundle.manifest, signature);
  // Sharing the table keeps the whole file in memory, so it pays only if the table is most of it.
  const auto file = bundle.file(kWeights);
  if (signature.vocabulary * signature.input_size * sizeof(float) > file->size / 10 * 9) {
    bundle.network->embedding_owner = file;
  }
} catch (const std::runtime_error& error) {
  fail(RNNX_INVALID_MODEL, error.what(), "; export the bundle again, or upgrade rnnx");
}

bool is_graph(const std::string& name) { return name.ends_with(".onnx"); }

void parse_file(Bundle& bundle, const std::string& name, std::string_view bytes) try {
  if (is_graph(name)) check_self_contained(bytes);
  if (name == kWeights) bundle.weights = parse_safetensors(bytes);
  if (name == kReference) bundle.stored = parse_safetensors(bytes);
  // The JSON parser would stop at a zero byte and ignore the rest.
  if (name == kTokenizer && (bytes.find('\0') != bytes.npos ||
                             !Json::accept(bytes.data(), bytes.data() + bytes.size()))) {
    malformed("it is not JSON");
  }
} catch (const Malformed& flaw) {
  fail(RNNX_INVALID_MODEL, name, " cannot be read (", flaw.what(), ")", kRemedy);
}

}  // namespace

Bundle::Bundle(const std::string& folder) try : folder_(folder) {
  if (folder.empty()) fail(RNNX_INVALID_MODEL, "the path is empty; give a bundle's folder");
  try {
    files_[kManifest] = std::make_shared<const Bytes>(read_manifest(folder));
    manifest = parse_manifest(*files_[kManifest]);
  } catch (const Malformed& flaw) {
    fail(RNNX_INVALID_MODEL, kManifest, " is truncated or damaged (", flaw.what(), ")",
         kManifestRemedy);
  }
  // The weights sort last, so a large graph has been freed again before they are read.
  for (const auto& entry : manifest.files) add_file(entry.first);
  if (!manifest.network.empty()) read_network(*this);
  read_probes(*this);
} catch (const Error& error) {
  fail(error.status, folder, ": ", error.what());
}

std::shared_ptr<const Bytes> Bundle::graph(const std::string& name, const Manifest& form) const {
  auto complete = file(kGraph);
  const auto add = [&](const std::string& weightless) {
    complete = std::make_shared<const Bytes>(with_weights(*file(weightless), *complete));
  };
  if (form.has_lifted_states) add(stream_graph(kGraph));
  if (name != kGraph) add(form.has_lifted_states ? stream_graph(name) : name);
  return complete;
}

void Bundle::add_file(const std::string& name) {
  std::unique_ptr<const File> file(new File(open_inside(folder_, name)));
  const auto bytes = read_verified(*file, name, manifest.files.at(name));
  parse_file(*this, name, *bytes);
  if (is_graph(name) && bytes->size > kLargestKeptGraph && !manifest.network.empty()) {
    deferred_[name] = std::move(file);
  } else {
    files_[name] = bytes;
  }
}

std::shared_ptr<const Bytes> Bundle::file(const std::string& name) const try {
  const std::lock_guard guard(lock_);
  if (files_.contains(name)) return files_.at(name);
  if (!deferred_.contains(name)) return nullptr;
  return files_[name] = read_verified(*deferred_.at(name), name, manifest.files.at(name));
} catch (const Error& error) {
  fail(error.status, folder_, ": ", error.what());
}

}  // namespace rnnx
