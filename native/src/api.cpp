// The C boundary: handles, and exceptions turned into statuses.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>

#include "engines/fused.hpp"
#include "rnnx/rnnx.h"
#include "src/model.hpp"

struct rnnx_bundle : rnnx::Bundle {
  using Bundle::Bundle;
};

struct rnnx_model {
  std::shared_ptr<const rnnx::Model> model;
};

struct rnnx_session {
  std::shared_ptr<const rnnx::Model> model;
  rnnx::Call call;
  std::unique_ptr<rnnx::Session> inner;
  std::optional<rnnx::Call> chunks{};            // This is set if the model has streams.
  std::unique_ptr<rnnx::Session> for_streams{};  // A graph engine's, made at the first push.
};

namespace {

constexpr int32_t kMostThreads = 1024;

thread_local char last_error[2048];

rnnx_status report(rnnx_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  // The message may quote an untrusted bundle and reach a terminal, so control characters go.
  for (char* c = last_error; *c; ++c) {
    if (uint8_t(*c) < ' ' && *c != '\n') *c = '?';
  }
  return status;
}

template <typename Body>
rnnx_status guarded(Body body) noexcept {
  try {
    body();
    return RNNX_OK;
  } catch (const rnnx::Error& error) {
    return report(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return report(RNNX_OUT_OF_MEMORY, "out of memory; use a smaller batch or fewer threads");
  } catch (const std::exception& error) {
    return report(RNNX_INTERNAL, error.what());
  } catch (...) {
    return report(RNNX_INTERNAL, "the engine failed, and gave no reason");
  }
}

template <typename T>
T* required(T* pointer, const char* name) {
  if (!pointer) rnnx::fail(RNNX_INVALID_ARGUMENT, name, " must not be NULL");
  return pointer;
}

template <typename T>
std::span<T> span_of(T* first, size_t count, const char* name) {
  return {count ? required(first, name) : first, count};
}

rnnx_options read_options(const rnnx_options* requested) {
  constexpr size_t kFirstRelease = offsetof(rnnx_options, device) + sizeof(int32_t), kMost = 4096;
  rnnx_options options{};
  if (requested) {
    const size_t size = requested->struct_size;
    if (size < kFirstRelease || size > kMost) {
      rnnx::fail(RNNX_INVALID_ARGUMENT, "set options.struct_size to sizeof(rnnx_options)");
    }
    // Fields that an older caller lacks stay zero. Fields that a newer caller adds must be zero.
    const char* bytes = reinterpret_cast<const char*>(requested);
    const size_t known = std::min(size, sizeof options);
    std::memcpy(&options, requested, known);
    if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte; })) {
      rnnx::fail(RNNX_INVALID_ARGUMENT, "an option is newer than this library; upgrade rnnx");
    }
  }
  if (options.threads < 0 || options.threads > kMostThreads) {
    rnnx::fail(RNNX_INVALID_ARGUMENT, "threads must be from 0 to ", kMostThreads);
  }
  options.threads = std::max(options.threads, 1);
  return options;
}

// Returns the session's call for a push, or throws with the reason why the model has no streams.
rnnx::Call& chunks_of(rnnx_session* session) {
  required(session, "session")->model->stream_form();
  return *session->chunks;
}

rnnx::Session& pusher_of(rnnx_session& session) {
  const rnnx::Model& model = *session.model;
  if (model.fused) return *session.inner;
  if (!session.for_streams) {
    session.for_streams = passing_states(model.stream_form(), model.stream_engine().open_session());
  }
  return *session.for_streams;
}

// Runs `body` while no other call can use the stream.
template <typename Body>
rnnx_status with_stream(const rnnx_stream* stream, Body body) noexcept {
  return guarded([&] {
    rnnx_stream* const only[] = {const_cast<rnnx_stream*>(required(stream, "stream"))};
    const rnnx::Claim claim(only, stream->model.get());
    body();
  });
}

void check_state_size(const rnnx_stream& stream, const void* state, size_t size) {
  if (size) required(state, "state");
  if (size == stream.state.size()) return;
  rnnx::fail(RNNX_INVALID_ARGUMENT, "a state of this model has ", stream.state.size(),
             " bytes, not ", size, "; see rnnx_model_info.state_bytes");
}

}  // namespace

const char* rnnx_version(void) { return RNNX_VERSION; }

const char* rnnx_last_error(void) { return last_error; }

rnnx_status rnnx_model_open(const char* folder, const rnnx_options* requested, rnnx_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    const rnnx_options options = read_options(requested);
    const auto bundle = std::make_shared<const rnnx::Bundle>(required(folder, "folder"));
    *model = new rnnx_model{std::make_shared<rnnx::Model>(bundle, options)};
  });
}

rnnx_status rnnx_model_create(const char* description, const char* precision,
                              const rnnx_input* weights, size_t weight_count,
                              const rnnx_options* options, rnnx_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    const rnnx::Network network = rnnx::parse_network(required(description, "description"),
                                                      span_of(weights, weight_count, "weights"));
    *model = new rnnx_model{std::make_shared<rnnx::Model>(network, precision ? precision : "fp32",
                                                          read_options(options))};
  });
}

rnnx_status rnnx_model_create_from_bundle(const rnnx_bundle* bundle, const rnnx_options* options,
                                          rnnx_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    const rnnx::Network& network = rnnx::network_of(*required(bundle, "bundle"));
    *model = new rnnx_model{
        std::make_shared<rnnx::Model>(network, bundle->manifest.precision, read_options(options))};
  });
}

const rnnx_model_info* rnnx_model_get_info(const rnnx_model* model) {
  return model ? &model->model->info : nullptr;
}

void rnnx_model_free(rnnx_model* model) { delete model; }

rnnx_status rnnx_session_create(const rnnx_model* model, rnnx_session** session) {
  return guarded([&] {
    *required(session, "session") = nullptr;
    const auto& shared = required(model, "model")->model;
    std::unique_ptr<rnnx_session> made(
        new rnnx_session{shared, rnnx::Call(shared->manifest), shared->engine->open_session()});
    if (!shared->info.cannot_stream) made->chunks.emplace(shared->stream_form().chunks);
    *session = made.release();
  });
}

void rnnx_session_free(rnnx_session* session) { delete session; }

rnnx_status rnnx_session_output_sizes(rnnx_session* session, int64_t rows, const rnnx_input* inputs,
                                      size_t input_count, rnnx_output* outputs,
                                      size_t output_count) {
  return guarded([&] {
    rnnx::Call& call = required(session, "session")->call;
    call.bind_lengths(rows, span_of(inputs, input_count, "inputs"));
    call.size_outputs(span_of(outputs, output_count, "outputs"));
    call.write_offsets({outputs, output_count});
  });
}

rnnx_status rnnx_session_run(rnnx_session* session, int64_t rows, const rnnx_input* inputs,
                             size_t input_count, const rnnx_output* outputs, size_t output_count) {
  return guarded([&] {
    rnnx::Call& call = required(session, "session")->call;
    call.bind_inputs(rows, span_of(inputs, input_count, "inputs"));
    call.bind_outputs(span_of(outputs, output_count, "outputs"));
    call.check_values();
    session->inner->run(call);
    call.write_offsets({outputs, output_count});
  });
}

rnnx_status rnnx_session_enqueue(rnnx_session* session, int64_t rows, const rnnx_input* inputs,
                                 size_t input_count, const rnnx_output* outputs,
                                 size_t output_count, int64_t padded_length, void* stream) {
  return guarded([&] {
    rnnx::Call& call = required(session, "session")->call;
    call.bind_inputs(rows, span_of(inputs, input_count, "inputs"), padded_length);
    call.bind_outputs(span_of(outputs, output_count, "outputs"));
    session->inner->enqueue(call, stream);
    call.write_offsets({outputs, output_count});
  });
}

rnnx_status rnnx_session_wait(rnnx_session* session) {
  return guarded([&] { required(session, "session")->inner->wait(); });
}

rnnx_status rnnx_stream_create(const rnnx_model* model, rnnx_stream** stream) {
  return guarded([&] {
    *required(stream, "stream") = nullptr;
    const auto& shared = required(model, "model")->model;
    const size_t bytes = shared->stream_form().state_bytes;
    if (!shared->fused) shared->stream_engine();  // Its failure is reported before any push.
    *stream = new rnnx_stream{shared, std::vector<std::byte>(bytes)};
  });
}

void rnnx_stream_free(rnnx_stream* stream) { delete stream; }

rnnx_status rnnx_session_push(rnnx_session* session, int64_t rows, rnnx_stream* const* streams,
                              const rnnx_input* inputs, size_t input_count,
                              const rnnx_output* outputs, size_t output_count) {
  return guarded([&] {
    rnnx::Call& call = chunks_of(session);
    call.bind_inputs(rows, span_of(inputs, input_count, "inputs"));
    session->model->stream_form().check_frames(call);
    call.bind_outputs(span_of(outputs, output_count, "outputs"));
    call.check_values();
    const rnnx::Streams all = span_of(streams, call.rows, "streams");
    const rnnx::Claim claim(all, session->model.get());
    pusher_of(*session).push(call, all);
    call.write_offsets({outputs, output_count});
  });
}

rnnx_status rnnx_session_push_sizes(rnnx_session* session, int64_t rows, const rnnx_input* inputs,
                                    size_t input_count, rnnx_output* outputs, size_t output_count) {
  return guarded([&] {
    rnnx::Call& call = chunks_of(session);
    call.bind_lengths(rows, span_of(inputs, input_count, "inputs"));
    call.size_outputs(span_of(outputs, output_count, "outputs"));
    call.write_offsets({outputs, output_count});
  });
}

rnnx_status rnnx_stream_reset(rnnx_stream* stream) {
  return with_stream(stream, [&] { std::ranges::fill(stream->state, std::byte{}); });
}

rnnx_status rnnx_stream_save(const rnnx_stream* stream, void* state, size_t size) {
  return with_stream(stream, [&] {
    check_state_size(*stream, state, size);
    std::ranges::copy(stream->state, static_cast<std::byte*>(state));
  });
}

rnnx_status rnnx_stream_restore(rnnx_stream* stream, const void* state, size_t size) {
  return with_stream(stream, [&] {
    check_state_size(*stream, state, size);
    const auto* saved = static_cast<const std::byte*>(state);
    static_cast<const rnnx::Model*>(stream->model.get())->stream_form().check_state(saved);
    std::copy_n(saved, size, stream->state.begin());
  });
}

rnnx_status rnnx_bundle_open(const char* folder, rnnx_bundle** bundle) {
  return guarded([&] {
    *required(bundle, "bundle") = nullptr;
    *bundle = new rnnx_bundle(required(folder, "folder"));
  });
}

const void* rnnx_bundle_file(const rnnx_bundle* bundle, const char* name, size_t* size) {
  std::string_view bytes;
  guarded([&] {
    if (!bundle || !name) return;
    if (const auto file = bundle->file(name)) bytes = *file;
  });
  if (size) *size = bytes.size();
  return bytes.data();
}

void rnnx_bundle_free(rnnx_bundle* bundle) { delete bundle; }
