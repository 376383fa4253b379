// C++17 classes that own rnnx.h's handles and throw rnnx::Error. rnnx.h has the threading rules.
//
//   rnnx::Model model("attbilstm.rnnx");
//   rnnx::Session session(model);
//   std::vector<int32_t> ids{4, 18, 9, 7, 2};
//   std::vector<int64_t> offsets{0, 3, 5};
//   rnnx::Outputs outputs = session.run(2, {{"ids", ids, offsets}});
//   const float* scores = outputs["scores"].data<float>();
#pragma once

#include <initializer_list>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rnnx/rnnx.h"

namespace rnnx {
inline namespace v2 {

class Error : public std::runtime_error {
 public:
  Error(rnnx_status code, const std::string& message) : runtime_error(message), status_(code) {}
  rnnx_status status() const noexcept { return status_; }

 private:
  rnnx_status status_;
};

namespace detail {

inline void check(rnnx_status status) {
  if (status != RNNX_OK) throw Error(status, rnnx_last_error());
}

constexpr rnnx_dtype dtype_of(const float*) { return RNNX_FLOAT32; }
constexpr rnnx_dtype dtype_of(const int32_t*) { return RNNX_INT32; }
constexpr rnnx_dtype dtype_of(const int64_t*) { return RNNX_INT64; }
constexpr rnnx_dtype dtype_of(const bool*) { return RNNX_BOOL; }
constexpr rnnx_dtype dtype_of(const uint8_t*) { return RNNX_BOOL; }

}  // namespace detail

// Borrows a name and contiguous containers of float, int32_t, int64_t, or bool or uint8_t.
class Input {
 public:
  // A per-row input.
  template <typename Values>
  Input(const char* name, const Values& values)
      : tensor_{name, detail::dtype_of(std::data(values)), std::data(values),
                static_cast<int64_t>(std::size(values)), nullptr} {}

  // A per-step input, with rows + 1 offsets.
  template <typename Values, typename Offsets>
  Input(const char* name, const Values& values, const Offsets& offsets) : Input(name, values) {
    tensor_.offsets = std::data(offsets);
    offset_count_ = std::size(offsets);
  }

 private:
  friend class Session;
  rnnx_input tensor_;
  size_t offset_count_ = 0;
};

class Output {
 public:
  const std::string& name() const noexcept { return name_; }
  rnnx_dtype dtype() const noexcept { return dtype_; }
  size_t size() const noexcept { return size_; }  // In elements.

  // Row i is items offsets()[i] to offsets()[i + 1]. Empty for a per-row output.
  const std::vector<int64_t>& offsets() const noexcept { return offsets_; }

  template <typename T>
  const T* data() const {
    const T* values = static_cast<const T*>(static_cast<const void*>(bytes_.data()));
    if (detail::dtype_of(values) != dtype_) {
      throw Error(RNNX_INVALID_ARGUMENT, "'" + name_ + "' is of another type; see its dtype()");
    }
    return values;
  }

 private:
  friend class Session;
  std::string name_;
  rnnx_dtype dtype_ = 0;
  size_t size_ = 0;
  std::vector<unsigned char> bytes_;
  std::vector<int64_t> offsets_;
};

// All of a run's outputs, in the model's order. It owns their memory.
class Outputs {
 public:
  const Output& operator[](std::string_view name) const {
    for (const Output& output : all_) {
      if (output.name() == name) return output;
    }
    throw Error(RNNX_INVALID_ARGUMENT, "there is no output '" + std::string(name) + "'");
  }
  auto begin() const noexcept { return all_.begin(); }
  auto end() const noexcept { return all_.end(); }

 private:
  friend class Session;
  std::vector<Output> all_;
};

// An rnnx_options that starts zeroed, with struct_size set.
struct Options : rnnx_options {
  Options() : rnnx_options{} { struct_size = sizeof(rnnx_options); }
};

class Model {
 public:
  explicit Model(const std::string& folder, const Options& options = {}) {
    rnnx_model* opened = nullptr;
    detail::check(rnnx_model_open(folder.c_str(), &options, &opened));
    handle_.reset(opened);
  }

  const rnnx_model_info& info() const noexcept { return *rnnx_model_get_info(get()); }
  rnnx_model* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<rnnx_model, void (*)(rnnx_model*)> handle_{nullptr, rnnx_model_free};
};

// One sequence that arrives in chunks. Session::push advances it.
class Stream {
 public:
  explicit Stream(const Model& model) : info_(rnnx_model_get_info(model.get())) {
    rnnx_stream* made = nullptr;
    detail::check(rnnx_stream_create(model.get(), &made));
    handle_.reset(made);
  }

  void reset() { detail::check(rnnx_stream_reset(get())); }

  std::vector<unsigned char> save() const {
    std::vector<unsigned char> state(info_->state_bytes);
    detail::check(rnnx_stream_save(get(), state.data(), state.size()));
    return state;
  }

  void restore(const std::vector<unsigned char>& state) {
    detail::check(rnnx_stream_restore(get(), state.data(), state.size()));
  }

  rnnx_stream* get() const noexcept { return handle_.get(); }

 private:
  const rnnx_model_info* info_;
  std::unique_ptr<rnnx_stream, void (*)(rnnx_stream*)> handle_{nullptr, rnnx_stream_free};
};

class Session {
 public:
  explicit Session(const Model& model) : info_(rnnx_model_get_info(model.get())) {
    rnnx_session* made = nullptr;
    detail::check(rnnx_session_create(model.get(), &made));
    handle_.reset(made);
  }

  // Reuses the memory of `outputs`, so that a loop need not allocate.
  template <typename Inputs = std::initializer_list<Input>>
  void run(size_t rows, const Inputs& inputs, Outputs& outputs) {
    prepare(rnnx_session_output_sizes, rows, inputs, outputs);
    detail::check(rnnx_session_run(get(), static_cast<int64_t>(rows), inputs_.data(),
                                   inputs_.size(), outputs_.data(), outputs_.size()));
  }

  template <typename Inputs = std::initializer_list<Input>>
  Outputs run(size_t rows, const Inputs& inputs) {
    Outputs outputs;
    run(rows, inputs, outputs);
    return outputs;
  }

  // Runs row i of the inputs as the next chunk of the i-th stream. `streams` is a Stream, or a
  // container of Streams or of pointers to them. It reuses the memory of `outputs`, as run does.
  template <typename Streams = std::initializer_list<Stream*>,
            typename Inputs = std::initializer_list<Input>>
  void push(const Streams& streams, const Inputs& inputs, Outputs& outputs) {
    prepare_push(streams, inputs, outputs);
    detail::check(rnnx_session_push(get(), static_cast<int64_t>(streams_.size()), streams_.data(),
                                    inputs_.data(), inputs_.size(), outputs_.data(),
                                    outputs_.size()));
  }

  template <typename Streams = std::initializer_list<Stream*>,
            typename Inputs = std::initializer_list<Input>>
  Outputs push(const Streams& streams, const Inputs& inputs) {
    Outputs outputs;
    push(streams, inputs, outputs);
    return outputs;
  }

  // Allocates what such a push needs, and does not run it. Pushes that are no larger then allocate
  // nothing in this class or in `outputs`.
  template <typename Streams = std::initializer_list<Stream*>,
            typename Inputs = std::initializer_list<Input>>
  void reserve(const Streams& streams, const Inputs& inputs, Outputs& outputs) {
    prepare_push(streams, inputs, outputs);
  }

  rnnx_session* get() const noexcept { return handle_.get(); }

 private:
  template <typename Streams, typename Inputs>
  void prepare_push(const Streams& streams, const Inputs& inputs, Outputs& outputs) {
    streams_.clear();
    if constexpr (std::is_same_v<Streams, Stream>) {
      streams_.push_back(streams.get());
    } else {
      for (const auto& stream : streams) streams_.push_back(handle_of(stream));
    }
    prepare(rnnx_session_push_sizes, streams_.size(), inputs, outputs);
  }

  static rnnx_stream* handle_of(const Stream& stream) { return stream.get(); }
  static rnnx_stream* handle_of(const Stream* stream) { return stream ? stream->get() : nullptr; }

  // Fills in the C tensors of a call, and makes room for its outputs.
  template <typename Inputs>
  void prepare(decltype(rnnx_session_output_sizes)* sizes, size_t rows, const Inputs& inputs,
               Outputs& outputs) {
    inputs_.clear();
    for (const Input& input : inputs) {
      if (input.tensor_.offsets && input.offset_count_ - 1 != rows) {
        throw Error(RNNX_INVALID_ARGUMENT, "a per-step input needs rows + 1 offsets");
      }
      inputs_.push_back(input.tensor_);
    }
    outputs_.clear();
    for (size_t i = 0; i < info_->output_count; ++i) {
      outputs_.push_back({info_->outputs[i]->name, 0, nullptr, 0, nullptr});
    }
    detail::check(sizes(get(), static_cast<int64_t>(rows), inputs_.data(), inputs_.size(),
                        outputs_.data(), outputs_.size()));
    outputs.all_.resize(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      make_room(outputs.all_[i], outputs_[i], info_->outputs[i]->time_axis ? rows + 1 : 0);
    }
  }

  static void make_room(Output& output, rnnx_output& tensor, size_t offsets) {
    output.name_ = tensor.name;
    output.dtype_ = tensor.dtype;
    output.size_ = static_cast<size_t>(tensor.size);
    const size_t width = tensor.dtype == RNNX_BOOL ? 1 : tensor.dtype == RNNX_INT64 ? 8 : 4;
    if (output.bytes_.size() < output.size_ * width) output.bytes_.resize(output.size_ * width);
    output.offsets_.resize(offsets);
    tensor.values = output.bytes_.data();
    tensor.offsets = output.offsets_.data();
  }

  const rnnx_model_info* info_;
  std::unique_ptr<rnnx_session, void (*)(rnnx_session*)> handle_{nullptr, rnnx_session_free};
  std::vector<rnnx_input> inputs_;
  std::vector<rnnx_output> outputs_;
  std::vector<rnnx_stream*> streams_;
};

}  // namespace v2

// The version changes with the classes' layout, so that old and new object files can be linked.
namespace v1 = v2;

}  // namespace rnnx
