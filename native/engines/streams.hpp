// Carries the states of streams from one push to the next.
#pragma once

#include <atomic>

#include "engines/engine.hpp"

struct rnnx_stream {
  std::shared_ptr<const void> model;  // The stream keeps it alive.
  std::vector<std::byte> state;       // The tensors of StreamForm::states, end to end.
  // The call that is using the stream, if any. A second call is refused, so none ever waits.
  mutable std::atomic<const void*> user = nullptr;
};

namespace rnnx {

// What a model's streams take, give and carry.
struct StreamForm {
  struct State : Streaming::State {
    size_t start, bytes;  // Its place in a stream's state.
    // A graph's own states may pass any input's range, as a count does, or a pooling's padding.
    bool unbounded;
  };

  explicit StreamForm(const Manifest& model);

  // Throws unless each row of a call on `chunks` is a whole number of frames.
  void check_frames(const Call& call) const;

  // Throws unless a saved state holds values that the model accepts.
  void check_state(const std::byte* state) const;

  Manifest whole;              // It has every state among its inputs and outputs.
  Manifest chunks;             // It has the inputs that a push takes, and the outputs it gives.
  std::vector<size_t> inputs;  // The index in `whole` of each input of `chunks`.
  std::vector<State> states;
  size_t state_bytes = 0;
};

// Marks streams as in use for as long as it lasts. It neither waits nor allocates.
class Claim {
 public:
  // Throws unless the streams are distinct, are this model's, and are not in use.
  Claim(Streams streams, const void* model);
  Claim(const Claim&) = delete;
  ~Claim() { release(streams_); }

 private:
  static void release(Streams streams);

  Streams streams_;
};

// Returns a session that pushes chunks through `session`, whose model has the manifest
// `form.whole`, by passing the states as ordinary inputs and outputs.
std::unique_ptr<Session> passing_states(const StreamForm& form, std::unique_ptr<Session> session);

}  // namespace rnnx
