#include "engines/streams.hpp"

#include <cmath>

namespace rnnx {
namespace {

class StatePassingSession : public Session {
 public:
  StatePassingSession(const StreamForm& form, std::unique_ptr<Session> graph)
      : form_(form), graph_(std::move(graph)), whole_(form.whole), staged_(form.states.size()) {}

  void run(const Call& call) override { graph_->run(call); }

  void push(const Call& call, Streams streams) override {
    whole_.rows = call.rows;
    whole_.offsets = call.offsets;
    for (size_t i = 0; i < call.inputs.size(); ++i) whole_.inputs[form_.inputs[i]] = call.inputs[i];
    std::ranges::copy(call.outputs, whole_.outputs.begin());
    for (size_t i = 0; i < staged_.size(); ++i) {
      const StreamForm::State& state = form_.states[i];
      auto& [before, after] = staged_[i];
      before.resize(call.rows * state.bytes);
      after.resize(before.size());
      for (size_t row = 0; row < call.rows; ++row) {
        std::memcpy(&before[row * state.bytes], &streams[row]->state[state.start], state.bytes);
      }
      whole_.inputs[state.input] = {before.data(), form_.whole.inputs[state.input].dtype};
      if (state.output >= call.outputs.size() || !call.outputs[state.output]) {
        whole_.outputs[state.output] = after.data();
      }
    }
    graph_->run(whole_);
    for (const StreamForm::State& state : form_.states) {
      const auto* after = static_cast<const std::byte*>(whole_.outputs[state.output]);
      for (size_t row = 0; row < call.rows; ++row) {
        std::memcpy(&streams[row]->state[state.start], after + row * state.bytes, state.bytes);
      }
    }
  }

 private:
  struct Staged {
    std::vector<std::byte> before, after;
  };

  const StreamForm& form_;
  const std::unique_ptr<Session> graph_;
  Call whole_;
  std::vector<Staged> staged_;  // For each state, that of every row.
};

}  // namespace

StreamForm::StreamForm(const Manifest& model) : whole(model.for_streams()), chunks(whole) {
  for (const Streaming::State& state : whole.stream->states) {
    const Spec& spec = whole.inputs[state.input];
    const bool unbounded = state.input >= model.inputs.size() && model.network.empty();
    states.push_back({state, state_bytes, spec.item * width_of(spec.dtype), unbounded});
    state_bytes += states.back().bytes;
  }
  chunks.outputs = model.outputs;
  chunks.inputs.clear();
  for (size_t i = 0; i < whole.inputs.size(); ++i) {
    if (std::ranges::count(states, i, &State::input)) continue;
    inputs.push_back(i);
    chunks.inputs.push_back(whole.inputs[i]);
  }
}

void StreamForm::check_frames(const Call& call) const {
  const int64_t frame = whole.stream->frame, *offsets = call.offsets[0];
  for (size_t row = 0; offsets && frame > 1 && row < call.rows; ++row) {
    if (const int64_t length = offsets[row + 1] - offsets[row]; length % frame) {
      fail(RNNX_INVALID_ARGUMENT, "row ", row, ": its length, ", length,
           ", is not a whole number of frames of ", frame,
           " steps; keep the rest for the next push");
    }
  }
}

void StreamForm::check_state(const std::byte* saved) const {
  for (const State& state : states) {
    const Spec& spec = whole.inputs[state.input];
    const std::vector<std::byte> aligned(saved + state.start, saved + state.start + state.bytes);
    if (state.unbounded && spec.dtype == RNNX_FLOAT32) {
      const auto* values = reinterpret_cast<const float*>(aligned.data());
      if (std::none_of(values, values + spec.item, [](float x) { return std::isnan(x); })) continue;
    }
    try {
      check_row(whole, spec, 0, {aligned.data(), spec.dtype}, spec.item);
    } catch (const Error&) {
      fail(RNNX_INVALID_ARGUMENT, "the state '", spec.name,
           "' holds a value that the model does not take; give what rnnx_stream_save wrote");
    }
  }
}

Claim::Claim(Streams streams, const void* model) : streams_(streams) {
  for (size_t row = 0; row < streams.size(); ++row) {
    const rnnx_stream* stream = streams[row];
    const char* flaw = nullptr;
    if (!stream) {
      flaw = "must not be NULL";
    } else if (stream->model.get() != model) {
      flaw = "belongs to another model; push it with a session of its own model";
    } else if (const void* user = nullptr;
               !stream->user.compare_exchange_strong(user, this, std::memory_order_acquire)) {
      flaw = user == this ? "is given twice; join its chunks, or push them one after the other"
                          : "is in use by another thread; give a stream to one thread at a time";
    }
    if (!flaw) continue;
    release(streams.first(row));
    fail(RNNX_INVALID_ARGUMENT, streams.size() > 1 ? join("row ", row, ": ") : "", "the stream ",
         flaw);
  }
}

void Claim::release(Streams streams) {
  for (const rnnx_stream* stream : streams) stream->user.store(nullptr, std::memory_order_release);
}

std::unique_ptr<Session> passing_states(const StreamForm& form, std::unique_ptr<Session> session) {
  return std::make_unique<StatePassingSession>(form, std::move(session));
}

}  // namespace rnnx
