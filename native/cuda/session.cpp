#include "cuda/session.hpp"

#include <exception>
#include <utility>

namespace rnnx::cuda {
namespace {

constexpr size_t kMostTokens = size_t{1} << 30;  // The kernels count them in an int.

// If a call fails halfway, what it has queued must end before the buffers are used again.
struct DrainOnFailure {
  ~DrainOnFailure() {
    if (std::uncaught_exceptions() > before) driver.await_stream.try_call(stream);
  }
  const Driver& driver;
  Handle stream;
  int before = std::uncaught_exceptions();
};

// Refuses an address that the GPU cannot reach. A kernel that touched one would ruin the CUDA
// context for the whole process.
void require_reachable(const Driver& driver, const std::string& name, const void* address) {
  constexpr int kDevicePointer = 3;  // A CUpointer_attribute.
  void* seen = nullptr;
  if (address && driver.pointer_attribute.try_call(&seen, kDevicePointer, address)) {
    fail(RNNX_INVALID_ARGUMENT, "'", name,
         "' is not in this GPU's memory; for host memory, call rnnx_session_run");
  }
}

}  // namespace

Session::Session(const Model& model) : model_(model), device_(model.device), scheduler_(model) {
  constexpr unsigned kUntimed = 2;
  const Device::Current current(device_);
  stream_ = device_.make_stream();
  done_ = device_.make(device_.driver.create_event, device_.driver.destroy_event, kUntimed);
  launches_.emplace(model);
}

Session::~Session() {
  try {
    wait();
  } catch (const std::exception&) {
    // A destructor cannot report the error.
  }
}

Work Session::send(const Batch& batch, std::span<const std::byte> values, Handle stream) {
  if (batch.extent() > kMostTokens) {
    fail(RNNX_INVALID_ARGUMENT, "a batch may have ", kMostTokens, " steps in all; split it");
  }
  const size_t table = scheduler_.table_bytes(batch.rows), bytes = table + values.size();
  std::byte* sent = sent_.reserve(device_, bytes);
  const std::span<const Row> rows = scheduler_.write(batch, sent);
  std::ranges::copy(values, sent + table);
  device_.call(device_.driver.copy, inputs_.reserve(device_, bytes), sent, bytes, stream);
  return {batch, rows, reinterpret_cast<const Row*>(inputs_.data()), nullptr, stream};
}

void Session::run(const Batch& batch) {
  wait();
  if (!batch.rows) return;
  const Device::Current current(device_);
  const DrainOnFailure drain{device_.driver, stream_.get()};
  const Signature& signature = model_.signature;
  const size_t tokens = batch.tokens();
  Work work =
      send(batch,
           batch.ids ? std::as_bytes(std::span(batch.ids, tokens))
                     : std::as_bytes(std::span(batch.features, tokens * signature.input_size)),
           stream_.get());
  const std::byte* values = inputs_.data() + scheduler_.table_bytes(batch.rows);
  if (batch.ids) work.batch.ids = reinterpret_cast<const int32_t*>(values);
  if (batch.features) work.batch.features = reinterpret_cast<const float*>(values);

  const size_t items = signature.head == Head::steps ? tokens : batch.rows;
  const size_t output = batch.output ? items * signature.output_size : 0;
  const size_t attention = batch.attention ? tokens : 0, total = output + attention;
  float* outputs = outputs_.reserve(device_, total);
  float* received = received_.reserve(device_, total);
  if (batch.output) work.batch.output = outputs;
  if (batch.attention) work.batch.attention = outputs + output;
  launches_->queue(work);
  if (total)
    device_.call(device_.driver.copy, received, outputs, total * sizeof(float), work.stream);
  device_.call(device_.driver.await_stream, work.stream);
  std::copy_n(received, output, batch.output);
  std::copy_n(received + output, attention, batch.attention);
}

void Session::enqueue(const Batch& batch, void* stream) {
  wait();
  if (!batch.rows) return;
  const Device::Current current(device_);
  const Signature& signature = model_.signature;
  require_reachable(device_.driver, signature.input, batch.ids);
  require_reachable(device_.driver, signature.input, batch.features);
  require_reachable(device_.driver, signature.output, batch.output);
  require_reachable(device_.driver, signature.attention, batch.attention);
  const DrainOnFailure drain{device_.driver, stream};
  Work work = send(batch, {}, stream);
  work.faults = faults_.reserve(device_, batch.rows);
  launches_->queue(work);
  device_.call(device_.driver.record, done_.get(), stream);
  pending_rows_ = batch.rows;
}

void Session::wait() {
  if (!pending_rows_) return;
  const Device::Current current(device_);
  device_.call(device_.driver.await_event, done_.get());
  const std::span faults(faults_.data(), std::exchange(pending_rows_, 0));
  const size_t row = size_t(std::ranges::find(faults, 1) - faults.begin());
  if (row == faults.size()) return;
  if (const size_t words = model_.signature.vocabulary) {
    fail(RNNX_INVALID_ARGUMENT, "row ", row, ": a token id is outside the vocabulary (0 to ",
         words - 1, ")");
  }
  fail(RNNX_INVALID_ARGUMENT, "row ", row, ": a step holds NaN, infinity or a value past ",
       model_.signature.largest);
}

}  // namespace rnnx::cuda
