#include "bundle/manifest.hpp"

#include <cmath>
#include <set>
#include <utility>

#include "bundle/bundle.hpp"
#include "bundle/json.hpp"
#include "bundle/sha256.hpp"

namespace rnnx {
namespace {

constexpr int64_t kFormatVersion = 2;
constexpr size_t kMostTensors = 256, kMostReferences = 256;

// A later release may write values that this one cannot run.
[[noreturn]] void unsupported(const char* what, const std::string& value) {
  fail(RNNX_INVALID_MODEL, kManifest, " describes the ", what, " '", value,
       "', which this rnnx cannot run; upgrade rnnx");
}

void verify_checksum(std::string_view bytes) {
  constexpr std::string_view kKey = R"("checksum": ")";
  constexpr size_t kDigits = 64;
  if (const size_t key = bytes.find(kKey); key != bytes.npos) {
    std::string blank(bytes);
    blank.replace(key + kKey.size(), kDigits, kDigits, '0');
    if (sha256(blank) == bytes.substr(key + kKey.size(), kDigits)) return;
  }
  fail(RNNX_INVALID_MODEL, kManifest, " was altered: its checksum does not match", kManifestRemedy);
}

// Returns `fallback` only if the key is absent. An explicit null is returned as it is.
Json field_or(const Json& object, const char* key, Json fallback) {
  return object.contains(key) ? field(object, key) : fallback;
}

Role parse_role(const std::string& role, bool input) {
  if (role == "step") return Role::step;
  if (role == "row" || role == "state") return Role::row;
  if (role == "lengths" && input) return Role::lengths;
  if (role == "mask" && input) return Role::mask;
  unsupported("role", role);
}

rnnx_dtype parse_dtype(const std::string& name) {
  for (const rnnx_dtype dtype : {RNNX_FLOAT32, RNNX_INT32, RNNX_INT64, RNNX_BOOL}) {
    if (name == name_of(dtype)) return dtype;
  }
  unsupported("type", name);
}

// Returns the name of the time axis that the tensor has or measures, if any.
std::string parse_shape(const Json& json, Spec& spec) {
  const Json::array_t& shape = list(field(json, "shape"), "shape", kMostRank);
  const int64_t last = int64_t(shape.size()) - 1;
  spec.batch_axis = size_t(whole(field_or(json, "batch_axis", 0), "batch_axis", 0, last));
  if (spec.role == Role::step || spec.role == Role::mask) {
    spec.time_axis = size_t(whole(field(json, "time_axis"), "time_axis", 0, last));
  } else if (!field(json, "time_axis").is_null()) {
    malformed("only a step or a mask has a 'time_axis'");
  }
  if (spec.time_axis == spec.batch_axis) malformed("its batch and time axes are the same");
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i == spec.batch_axis || i == spec.time_axis) {
      text(shape[i], "a dynamic axis of shape");
      spec.shape.push_back(0);
    } else {
      spec.shape.push_back(
          whole(shape[i], "a size of shape", 1, kLargestItem / int64_t(spec.item)));
      spec.item *= size_t(spec.shape.back());
    }
  }
  if (spec.derived() && spec.item != 1) malformed("lengths and masks have one number an item");
  const std::string measures = text(field_or(json, "measures", "time"), "measures");
  return spec.time_axis ? text(shape[*spec.time_axis], "shape") : measures;
}

// Checks that the tensor's type can hold the value, because the conversion is undefined otherwise.
double parse_element(const Json& json, const Spec& spec) {
  const double value = json.is_boolean() ? json.get<bool>() : number(json, "pad_value");
  const bool fits = spec.role == Role::mask || spec.dtype == RNNX_BOOL ? value == 0 || value == 1
                    : spec.dtype == RNNX_FLOAT32
                        ? std::fabs(value) <= std::numeric_limits<float>::max()
                        : value == std::floor(value) &&
                              value >= (spec.dtype == RNNX_INT32 ? -0x1p31 : -0x1p63) &&
                              value < (spec.dtype == RNNX_INT32 ? 0x1p31 : 0x1p63);
  if (!fits) malformed("it cannot hold the 'pad_value' ", value);
  return value;
}

void parse_values(const Json& json, Spec& spec, bool input) {
  if (const Json& size = field(json, "vocabulary"); !size.is_null()) {
    if (!is_integer(spec.dtype)) malformed("only integers have a 'vocabulary'");
    spec.vocabulary = whole(size, "vocabulary", 1, INT32_MAX);
  }
  const Json pad = field_or(json, "pad_value", 0);
  if (pad.is_array() && !input) {
    if (pad.size() != spec.item) malformed("its 'pad_value' is not one step");
    for (const Json& value : pad) parse_element(value, spec);
  } else {
    spec.pad_value = parse_element(pad, spec);
  }
  spec.ends_rows = flag(field_or(json, "ends_rows", false), "ends_rows");
  flag(field_or(json, "trimmed", false), "trimmed");
}

void parse_steps(const Json& json, Spec& spec, const Manifest& manifest) {
  const Json::array_t& steps = list(json, "steps");
  if (steps.size() != 4) malformed("'steps' must have four numbers");
  spec.scale = whole(steps[0], "scale", 1, kLongestRow);
  spec.shift = whole(steps[1], "shift", -kLongestRow, kLongestRow);
  spec.stride = whole(steps[2], "stride", 1, kLongestRow);
  spec.offset = whole(steps[3], "offset", -kLongestRow, kLongestRow);
  if (spec.steps_for(manifest.min_length) < 0 ||
      spec.steps_for(manifest.max_length) > kLongestRow) {
    malformed("its 'steps' give a length outside 0 to ", kLongestRow);
  }
}

Spec parse_spec(const Json& json, const Manifest& manifest, bool input, std::string& axis) {
  Spec spec;
  spec.name = text(field(json, "name"), "name");
  if (spec.name.empty() || spec.name.find('\0') != spec.name.npos) {
    malformed("a tensor's name is empty or holds a zero");
  }
  try {
    spec.role = parse_role(text(field(json, "role"), "role"), input);
    spec.dtype = parse_dtype(text(field(json, "dtype"), "dtype"));
    if (spec.role == Role::lengths && spec.dtype == RNNX_BOOL) malformed("lengths are not bool");
    axis = parse_shape(json, spec);
    parse_values(json, spec, input);
    if (const Json& steps = field(json, "steps"); !steps.is_null()) {
      if (input || spec.role != Role::step) malformed("only a per-step output has 'steps'");
      parse_steps(steps, spec, manifest);
    }
    // With pad_to, the model reads the padding as real steps, so it must be a valid input.
    if (input && manifest.pad_to && spec.role == Role::step &&
        (spec.vocabulary
             ? spec.pad_value < 0 || spec.pad_value >= double(spec.vocabulary)
             : spec.dtype == RNNX_FLOAT32 && std::fabs(spec.pad_value) > manifest.largest())) {
      malformed("its 'pad_value' is not one that a step may hold");
    }
  } catch (const Malformed& flaw) {
    malformed("tensor '", spec.name, "': ", flaw.what());
  }
  return spec;
}

std::vector<Spec> parse_specs(const Json& json, Manifest& manifest, bool input) {
  const char* key = input ? "inputs" : "outputs";
  std::vector<Spec> specs;
  std::vector<std::string> axis_of, &axes = manifest.axes;
  for (const Json& entry : list(field(json, key), key, kMostTensors)) {
    std::string& axis = axis_of.emplace_back();
    specs.push_back(parse_spec(entry, manifest, input, axis));
    if (input && specs.back().role == Role::step && !std::ranges::count(axes, axis)) {
      axes.push_back(axis);
    }
  }
  if (specs.empty()) malformed("it has no ", key);
  if (axes.size() > kMostAxes) {
    unsupported("number of time axes", std::to_string(axes.size()));
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    if (specs[i].role == Role::row) continue;
    specs[i].axis = size_t(std::ranges::find(axes, axis_of[i]) - axes.begin());
    if (specs[i].axis == axes.size()) {
      malformed("no input has the time axis of '", specs[i].name, "'");
    }
  }
  return specs;
}

void require_distinct_names(const Manifest& manifest) {
  std::set<std::string> names;
  for (const std::vector<Spec>* specs : {&manifest.inputs, &manifest.outputs}) {
    for (const Spec& spec : *specs) {
      if (!names.insert(spec.name).second) malformed("two tensors are named '", spec.name, "'");
    }
  }
}

std::optional<KernelGraph> parse_kernels(const Json& json, const Manifest& manifest) {
  if (json.is_null()) return std::nullopt;
  for (const Json& layer : list(field(json, "layers"), "layers")) text(layer, "a layer");
  text(field(json, "arithmetic"), "arithmetic");
  const bool lengths = flag(field(json, "lengths"), "lengths");
  if (lengths && manifest.axes.size() != 1) malformed("kernels take the lengths of one time axis");
  return KernelGraph{lengths, field(json, "layers").size()};
}

size_t state_index(const std::vector<Spec>& specs, const std::string& name) {
  const auto found = std::ranges::find(specs, name, &Spec::name);
  if (found == specs.end() || found->role != Role::row) malformed("'", name, "' is not a state");
  return size_t(found - specs.begin());
}

void parse_stream(const Json& json, Manifest& manifest) {
  if (json.is_null()) return;
  if (manifest.axes.size() > 1) malformed("a stream has at most one time axis");
  Streaming& stream = manifest.stream.emplace();
  stream.frame = whole(field_or(json, "frame", 1), "frame", 1, manifest.max_length);
  stream.ignores_padding = flag(field_or(json, "ignores_padding", false), "ignores_padding");
  stream.kernels = parse_kernels(field(json, "kernels"), manifest);
  const Json &states = field(json, "states"), lifted = field_or(json, "lifted", Json::array());
  for (const Json& entry : list(lifted, "lifted", kMostTensors)) {
    std::string axis;
    const Spec& input = stream.lifted_inputs.emplace_back(parse_spec(entry, manifest, true, axis));
    stream.lifted_outputs.emplace_back(input).name = text(field(states, input.name), "a state");
  }
  const Manifest whole = manifest.for_streams();
  require_distinct_names(whole);
  for (const Spec& output : whole.outputs) {
    if (output.steps_for(whole.min_length) < 0) malformed("a frame is too short for the model");
  }
  for (const auto& [name, next] : members(states, "states")) {
    const Streaming::State state{state_index(whole.inputs, name),
                                 state_index(whole.outputs, text(next, "a state"))};
    const Spec &input = whole.inputs[state.input], &output = whole.outputs[state.output];
    if (input.item != output.item || input.dtype != output.dtype) {
      malformed("'", output.name, "' cannot be the next value of '", name, "'");
    }
    stream.states.push_back(state);
  }
  std::ranges::sort(stream.states, {}, &Streaming::State::input);
}

void parse_limits(const Json& limits, const Json& padding, Manifest& manifest) {
  manifest.max_batch = whole(field(limits, "max_batch"), "max_batch", 1, kLongestRow);
  const int64_t longest = whole(field(limits, "max_length"), "max_length", 1, kLongestRow);
  manifest.max_length = longest;
  manifest.min_length = whole(field_or(limits, "min_length", 1), "min_length", 1, longest);
  manifest.ignores_padding = flag(field(padding, "ignored"), "ignored");
  flag(field_or(padding, "kept", false), "kept");
  if (const Json& length = field(padding, "pad_to"); !length.is_null()) {
    manifest.pad_to = whole(length, "pad_to", longest, longest);
  }
}

// Accepts only the format's own file names, so that none can lead out of the folder.
void parse_files(const Json& json, Manifest& manifest) {
  std::set<std::string> expected{kGraph, kReference}, optional{kTokenizer, kLoweredGraph}, listed;
  if (!manifest.network.empty()) expected.insert(kWeights);
  if (manifest.kernels) expected.insert(kKernelGraph);
  if (manifest.stream && !manifest.stream->lifted_inputs.empty()) {
    expected.insert(stream_graph(kGraph));
    optional.insert(stream_graph(kLoweredGraph));
    if (manifest.stream->kernels) expected.insert(stream_graph(kKernelGraph));
  }
  const Json::object_t& files = members(field(json, "files"), "files");
  for (const auto& [name, entry] : files) {
    if (!optional.contains(name)) listed.insert(name);
  }
  if (listed != expected || manifest.references.empty()) {
    fail(RNNX_INVALID_MODEL, kManifest, " does not list a bundle's files and references",
         kManifestRemedy);
  }
  for (const auto& [name, entry] : files) {
    manifest.files[name] = {size_t(whole(field(entry, "bytes"), "bytes", 0, kLargestFile)),
                            text(field(entry, "sha256"), "sha256")};
  }
}

Reference parse_reference(const Json& json, const Manifest& manifest) {
  const auto tolerance = [](const Json& value, const char* name) {
    if (number(value, name) < 0) malformed("'", name, "' must not be negative");
    return number(value, name);
  };
  Reference reference{
      text(field(json, "name"), "name"), tolerance(field(json, "rtol"), "rtol"), {}};
  for (const Spec& output : manifest.outputs) {
    reference.atol.push_back(tolerance(field(field(json, "atol"), output.name), "atol"));
  }
  return reference;
}

// The library does not use these fields, but `rnnx inspect` prints them.
void check_history(const Json& json) {
  text(field(json, "weights"), "weights");
  whole(field_or(json, "samples", 0), "samples", 0, INT32_MAX);
  whole(field_or(json, "longest_proved", 0), "longest_proved", 0, INT32_MAX);
  const Json constants = field_or(json, "constants", Json::object());
  for (const auto& [name, value] : members(constants, "constants")) {
    if (!value.is_boolean()) number(value, "a constant");
  }
  const Json tools = field_or(json, "tools", Json::object());
  for (const auto& [tool, version] : members(tools, "tools")) text(version, "a tool's version");
  const Json parity = field_or(json, "parity", Json::array());
  for (const Json& line : list(parity, "parity")) {
    for (const char* key : {"probe", "engine", "output"}) text(field(line, key), key);
    for (const char* key : {"error", "atol"}) number(field(line, key), key);
    flag(field(line, "passed"), "passed");
  }
}

}  // namespace

Manifest Manifest::for_streams() const {
  Manifest whole = *this;
  if (!stream || stream->lifted_inputs.empty()) return whole;
  std::ranges::copy(std::exchange(whole.stream->lifted_inputs, {}), back_inserter(whole.inputs));
  std::ranges::copy(std::exchange(whole.stream->lifted_outputs, {}), back_inserter(whole.outputs));
  whole.min_length = stream->frame;
  whole.ignores_padding = stream->ignores_padding;
  whole.pad_to = 0;
  whole.kernels = stream->kernels;
  whole.network.clear();
  whole.references.clear();
  whole.has_lifted_states = true;
  return whole;
}

Manifest parse_manifest(std::string_view bytes) {
  const Json json = parse_json(bytes);
  // The version is checked before the checksum, which a later format may compute differently.
  const int64_t version = whole(field(json, "format_version"), "format_version", 1, INT32_MAX);
  if (version > kFormatVersion) {
    fail(RNNX_INVALID_MODEL, kManifest, " has format version ", version,
         ", newer than this rnnx reads (", kFormatVersion, "); upgrade rnnx");
  }
  verify_checksum(bytes);

  Manifest manifest;
  manifest.model = text(field(json, "model"), "model");
  manifest.precision = text(field(json, "precision"), "precision");
  if (!is_precision(manifest.precision)) unsupported("precision", manifest.precision);
  parse_limits(field(json, "limits"), field(json, "padding"), manifest);
  manifest.inputs = parse_specs(json, manifest, true);
  manifest.outputs = parse_specs(json, manifest, false);
  require_distinct_names(manifest);
  if (manifest.axes.empty() && manifest.pad_to) malformed("it has no time axis for 'pad_to'");
  manifest.kernels = parse_kernels(field(json, "kernels"), manifest);
  parse_stream(field(json, "stream"), manifest);
  if (const Json& labels = field(json, "labels"); !labels.is_null()) {
    for (const Json& label : list(labels, "labels")) {
      manifest.labels.push_back(text(label, "a label"));
    }
    if (manifest.labels.size() != manifest.outputs.at(0).item) {
      malformed("'labels' must name each number of the first output");
    }
  }
  // Only the Python runtime takes text, so the library checks this field and does not keep it.
  if (const Json& marks = field(json, "entity_marks"); !marks.is_null()) {
    const std::string order = text(marks, "entity_marks");
    if (order != "e1-first" && order != "any-order") unsupported("entity marks", order);
  }
  if (const Json& network = field(json, "network"); !network.is_null()) {
    members(network, "network");
    manifest.network = network.dump();
  }
  const Json obstacles = field_or(json, "obstacles", Json::object());
  for (const auto& [engine, why] : members(obstacles, "obstacles")) {
    manifest.obstacles[engine] = text(why, "an obstacle");
  }
  for (const Json& entry : list(field(json, "references"), "references", kMostReferences)) {
    manifest.references.push_back(parse_reference(entry, manifest));
  }
  parse_files(json, manifest);
  check_history(json);
  return manifest;
}

}  // namespace rnnx
