#include "engines/reference_check.hpp"

#include <cmath>

namespace rnnx {
namespace {

// A probe's rows, repeated to make a batch that is large enough for a code path.
struct Repeated {
  Repeated(const Probe& probe, size_t times) : rows(probe.rows * int64_t(times)) {
    for (rnnx_input input : probe.inputs) {
      const auto* first = static_cast<const std::byte*>(input.values);
      std::vector<std::byte>& bytes = values.emplace_back();
      std::vector<int64_t>& bounds = offsets.emplace_back(1, 0);
      for (size_t i = 0; i < times; ++i) {
        bytes.insert(bytes.end(), first, first + size_t(input.size) * width_of(input.dtype));
        for (int64_t row = 0; input.offsets && row < probe.rows; ++row) {
          bounds.push_back(bounds.back() + input.offsets[row + 1] - input.offsets[row]);
        }
      }
      inputs.push_back(
          {input.name, input.dtype, bytes.data(), input.size * int64_t(times), bounds.data()});
    }
  }

  int64_t rows;
  std::vector<rnnx_input> inputs;
  std::vector<std::vector<std::byte>> values;
  std::vector<std::vector<int64_t>> offsets;
};

// Runs calls on the inputs of one probe, and compares their outputs with the stored ones.
class Trial {
 public:
  Trial(const Bundle& bundle, size_t index, const char* engine)
      : probe(bundle.probes[index]),
        manifest_(bundle.manifest),
        reference_(manifest_.references[index]),
        engine_(engine) {}

  // A float with all bits set is NaN, so a value that the engine leaves unwritten fails.
  void bind_outputs(Call& call) {
    results_.clear();
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const Spec& spec = manifest_.outputs[i];
      const size_t bytes = call.items(spec) * spec.item * width_of(spec.dtype);
      call.outputs[i] = results_.emplace_back(bytes, std::byte{255}).data();
    }
  }

  // Compares an output with the stored items from `first` on, which repeat after their end.
  void compare(size_t output, size_t first, const char* how) const {
    const Spec& spec = manifest_.outputs[output];
    const Stored& expected = *probe.outputs[output];
    const View got{results_[output].data(), spec.dtype};
    double worst = 0;
    for (size_t i = 0; expected.size && i < results_[output].size() / width_of(spec.dtype); ++i) {
      const double wanted = expected.number((first * spec.item + i) % expected.size);
      if (got.number(i) == wanted) continue;  // A masked score is infinite in both.
      const double error = std::fabs(got.number(i) - wanted);
      if (!std::isfinite(error)) worst = INFINITY;
      if (error > reference_.atol[output] + reference_.rtol * std::fabs(wanted)) {
        worst = std::max(worst, error);
      }
    }
    if (!worst) return;
    fail(RNNX_CHECK_FAILED, "engine ", engine_, " fails the bundle's reference check", how, ": ",
         spec.name, " is off by ", worst, " on the probe '", reference_.name, "'; ",
         engine_ == "trt" ? "check that the plan is this bundle's" : "use another engine",
         ", and see `rnnx verify`");
  }

  const Probe& probe;

 private:
  const Manifest& manifest_;
  const Reference& reference_;
  const std::string_view engine_;
  std::vector<std::vector<std::byte>> results_;
};

// Pushes the first row of a probe in two pieces: one frame, and then its other whole frames.
void push_in_pieces(Trial& trial, const StreamForm& form, Session& session) {
  Call call(form.chunks);
  rnnx_stream stream{nullptr, std::vector<std::byte>(form.state_bytes)};
  rnnx_stream* const streams[] = {&stream};
  std::vector<rnnx_input> inputs;
  int64_t length = 1, offsets[2]{};
  for (const rnnx_input& input : trial.probe.inputs) {
    const auto state = std::ranges::find_if(form.states, [&](const StreamForm::State& each) {
      return form.whole.inputs[each.input].name == input.name;
    });
    if (state == form.states.end()) {
      inputs.push_back(input);
      if (input.offsets) length = input.offsets[1], inputs.back().offsets = offsets;
    } else {
      const Spec& spec = form.whole.inputs[state->input];
      View{input.values, input.dtype}.copy(0, spec.item, &stream.state[state->start], spec.dtype);
    }
  }
  const int64_t frame = form.whole.stream->frame, usable = length - length % frame;
  std::vector<size_t> written(call.outputs.size());
  for (int64_t done = 0; done < usable; done += offsets[1]) {
    offsets[1] = done ? usable - done : frame;
    call.bind_inputs(1, inputs);
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const Spec& spec = form.chunks.inputs[i];
      View& input = call.inputs[i];
      if (spec.role == Role::step) input.values = input.at(size_t(done) * spec.item);
    }
    trial.bind_outputs(call);
    session.push(call, streams);
    for (size_t i = 0; i < written.size(); ++i) {
      const Spec& spec = form.chunks.outputs[i];
      const bool per_step = spec.role == Role::step;
      if (per_step || done + offsets[1] == length) trial.compare(i, written[i], " as a stream");
      if (per_step) written[i] += call.items(spec);
    }
  }
}

}  // namespace

void check_references(const Bundle& bundle, const CodePath& path, const char* engine) {
  for (size_t index = 0; index < bundle.probes.size(); ++index) {
    Trial trial(bundle, index, engine);
    const Repeated batch(trial.probe, (path.least_rows - 1) / size_t(trial.probe.rows) + 1);
    Call call(bundle.manifest);
    call.bind_inputs(batch.rows, batch.inputs);
    trial.bind_outputs(call);
    path.session->run(call);
    for (size_t i = 0; i < call.outputs.size(); ++i) trial.compare(i, 0, "");
  }
}

void check_pushes(const Bundle& bundle, const StreamForm& form, Session& session,
                  const char* engine) {
  for (size_t index = 0; index < bundle.probes.size(); ++index) {
    Trial trial(bundle, index, engine);
    push_in_pieces(trial, form, session);
  }
}

}  // namespace rnnx
