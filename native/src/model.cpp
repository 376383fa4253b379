#include "src/model.hpp"

#include "engines/fused.hpp"
#include "engines/network_manifest.hpp"
#include "engines/reference_check.hpp"

namespace rnnx {
namespace {

#ifndef RNNX_ORT
constexpr OpenEngine* kOpenOrt = nullptr;
#else
constexpr OpenEngine* kOpenOrt = open_ort;
#endif
#ifndef RNNX_TRT
constexpr OpenEngine* kOpenTrt = nullptr;
#else
constexpr OpenEngine* kOpenTrt = open_trt;
#endif

struct Entry {
  const char* name;
  OpenEngine* open;  // Null if this build leaves the engine out.
  const char* cmake_option;
  bool on_gpu, fused;
};

// `auto` tries the engines that need no GPU, in this order.
constexpr Entry kEngines[] = {{"cpu", open_cpu, "", false, true},
                              {"ort", kOpenOrt, "RNNX_ORT", false, false},
                              {"cuda", open_cuda, "", true, true},
                              {"trt", kOpenTrt, "RNNX_TRT", true, false}};

// Returns the engines to try. A GPU option rules out the CPU engines instead of being ignored.
std::vector<const Entry*> candidates(const rnnx_options& options) {
  std::string_view name = options.engine ? options.engine : "auto";
  if (name == "auto" && options.plan) name = "trt";
  std::vector<const Entry*> found;
  for (const Entry& entry : kEngines) {
    if (name == "auto" ? !entry.on_gpu : name == entry.name) found.push_back(&entry);
  }
  if (found.empty()) {
    fail(RNNX_INVALID_ARGUMENT, "there is no engine '", name,
         "'; choose auto, cpu, cuda, ort or trt");
  }
  if ((options.plan || options.stream_plan) && name != "trt") {
    fail(RNNX_INVALID_ARGUMENT, "engine ", name, " takes no plan; leave it out, or choose trt");
  }
  if (options.device && !found[0]->on_gpu) {
    fail(RNNX_INVALID_ARGUMENT, "engine ", name,
         " takes no device; leave it 0, or choose cuda or trt");
  }
  return found;
}

void check_precision(std::string_view engine, const Manifest& manifest) {
  if (manifest.precision == "int8" && engine != "cpu" && !(engine == "ort" && manifest.kernels)) {
    fail(RNNX_UNAVAILABLE, "engine ", engine, " cannot run int8; use ",
         manifest.kernels ? "auto" : "cpu", ", or export in fp32");
  }
}

std::unique_ptr<const Engine> open_checked(const Entry& entry, const Manifest& manifest,
                                           const Bundle& bundle, const rnnx_options& options) {
  if (!entry.open) {
    fail(RNNX_UNAVAILABLE, "this library was built without the engine ", entry.name,
         "; build it with -D", entry.cmake_option, "=ON");
  }
  check_precision(entry.name, manifest);
  std::unique_ptr<const Engine> engine = entry.open(manifest, bundle, options);
  for (const CodePath& path : engine->paths()) check_references(bundle, path, entry.name);
  return engine;
}

// Opens a graph engine on the graph that takes and gives the states that export lifted.
std::unique_ptr<const Engine> open_for_streams(const Entry& entry, const StreamForm& form,
                                               const Bundle& bundle, const rnnx_options& options) {
  std::unique_ptr<const Engine> engine = entry.open(form.whole, bundle, options);
  for (CodePath& path : engine->paths()) {
    check_pushes(bundle, form, *passing_states(form, std::move(path.session)), entry.name);
  }
  return engine;
}

// Returns why a model has no streams on an engine, or nothing if it has.
std::string stream_obstacle(const Manifest& manifest, const rnnx_options& options,
                            std::string_view engine) {
  if (!manifest.stream) {
    const auto why = manifest.obstacles.find("stream");
    return "the model cannot stream: " + (why != manifest.obstacles.end()
                                              ? why->second
                                              : "its bundle describes no streams; export it again");
  }
  if (engine == "cuda") return "engine cuda cannot run streams; use cpu, ort or trt";
  if (engine == "trt" && !manifest.stream->lifted_inputs.empty() && !options.stream_plan) {
    return "engine trt needs a second plan for streams; make it with `rnnx build --streams "
           "--out`, and give it as options.stream_plan";
  }
  return "";
}

}  // namespace

Model::Model(std::shared_ptr<const Bundle> bundle, const rnnx_options& options)
    : manifest(bundle->manifest), tokenizer_(bundle->file(kTokenizer)) {
  if (manifest.stream) stream_form_.emplace(manifest);
  const std::vector<const Entry*> entries = candidates(options);
  const auto note = [this](const char* name, std::string_view why) {
    passed_over_ += join(passed_over_.empty() ? "" : "\n", name, ": ", why);
  };
  rnnx_status status = RNNX_UNAVAILABLE;
  for (const Entry* entry : entries) {
    try {
      engine = open_checked(*entry, manifest, *bundle, options);
      if (!engine->warning.empty()) note(entry->name, engine->warning);
      fused = entry->fused;
      cannot_stream_ = stream_obstacle(manifest, options, entry->name);
      if (cannot_stream_.empty() && fused) {
        check_pushes(*bundle, *stream_form_, *engine->open_session(), entry->name);
      } else if (cannot_stream_.empty() && stream_form_->whole.has_lifted_states) {
        const std::string plan = options.stream_plan ? options.stream_plan : "";
        const std::string isa = options.cpu_isa ? options.cpu_isa : "";
        open_for_streams_ = [=, this] {
          rnnx_options kept = options;  // The caller's strings are gone by now.
          kept.engine = kept.stream_plan = nullptr;
          kept.plan = plan.c_str();
          kept.cpu_isa = isa.empty() ? nullptr : isa.c_str();
          return open_for_streams(*entry, *stream_form_, *bundle, kept);
        };
      }
      describe(entry->name);
      return;
    } catch (const Error& error) {
      if (entries.size() == 1) throw;
      if (status == RNNX_UNAVAILABLE) status = error.status;
      note(entry->name, error.what());
    }
  }
  fail(status, "no engine can run this bundle:\n", passed_over_);
}

Model::Model(const Network& network, const std::string& precision, const rnnx_options& options) {
  const char* name = candidates(options)[0]->name;
  const bool cuda = name == std::string_view("cuda");
  if (!cuda && name != std::string_view("cpu")) {
    fail(RNNX_INVALID_ARGUMENT, "engine ", name, " needs a bundle; call rnnx_model_open");
  }
  if (!is_precision(precision)) {
    fail(RNNX_INVALID_ARGUMENT, "there is no precision '", precision,
         "'; choose fp32, fp16 or int8");
  }
  manifest = manifest_of(network);
  manifest.precision = precision;
  check_precision(name, manifest);
  engine = open_fused(manifest, network, cuda, options);
  fused = true;
  if (manifest.stream) stream_form_.emplace(manifest);
  cannot_stream_ = stream_obstacle(manifest, options, name);
  describe(name);
}

const StreamForm& Model::stream_form() const {
  if (info.cannot_stream) fail(RNNX_UNAVAILABLE, info.cannot_stream);
  return *stream_form_;
}

const Engine& Model::stream_engine() const {
  const std::lock_guard guard(opening_);
  if (open_for_streams_) {
    stream_engine_ = open_for_streams_();
    open_for_streams_ = nullptr;
  }
  return stream_engine_ ? *stream_engine_ : *engine;
}

void Model::describe(const char* engine_name) {
  const auto list = [&](std::span<const Spec> specs, auto& described) {
    for (const Spec& spec : specs) {
      if (spec.derived()) continue;
      std::vector<int64_t>& shape = shapes_.emplace_back(spec.shape);
      std::erase(shape, 0);
      const char* axis = spec.role == Role::step ? manifest.axes[spec.axis].c_str() : nullptr;
      tensors_.push_back({spec.name.c_str(), spec.dtype, axis, shape.size(), shape.data(),
                          int64_t(spec.item), spec.vocabulary});
      described.push_back(&tensors_.back());
    }
  };
  list(manifest.inputs, inputs_);
  list(manifest.outputs, outputs_);
  const bool streams = cannot_stream_.empty();
  for (size_t i = 0; streams && i < stream_form_->states.size(); ++i) {
    list({&stream_form_->whole.inputs[stream_form_->states[i].input], 1}, states_);
  }
  for (const std::string& label : manifest.labels) labels_.push_back(label.c_str());
  info = {.name = manifest.model.c_str(),
          .precision = manifest.precision.c_str(),
          .engine = engine_name,
          .target = engine->target.c_str(),
          .passed_over = passed_over_.c_str(),
          .input_count = inputs_.size(),
          .inputs = inputs_.data(),
          .output_count = outputs_.size(),
          .outputs = outputs_.data(),
          .label_count = labels_.size(),
          .labels = labels_.data(),
          .min_length = manifest.min_length,
          .max_length = manifest.max_length,
          .max_batch = manifest.max_batch,
          .tokenizer = tokenizer_ ? tokenizer_->data.get() : nullptr,
          .cannot_stream = streams ? nullptr : cannot_stream_.c_str(),
          .frame = streams ? manifest.stream->frame : 0,
          .state_count = states_.size(),
          .states = states_.data(),
          .state_bytes = streams ? stream_form_->state_bytes : 0};
}

}  // namespace rnnx
