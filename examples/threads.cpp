// threads BUNDLE [ENGINE] < IDS: prints a classifier's label for each line of token ids.
// The threads share one model, and each has a session of its own.
#include <algorithm>
#include <future>
#include <iostream>
#include <rnnx/rnnx.hpp>
#include <sstream>

namespace {

constexpr size_t kThreads = 4;

struct Batch {
  std::vector<int64_t> ids, offsets{0};
};

Batch parse(const std::vector<std::string>& lines, size_t first, size_t end) {
  Batch batch;
  for (size_t i = first; i < end; ++i) {
    std::istringstream words(lines[i]);
    for (int64_t id; words >> id;) batch.ids.push_back(id);
    if (!words.eof()) throw std::runtime_error("token ids are whole numbers: " + lines[i]);
    batch.offsets.push_back(static_cast<int64_t>(batch.ids.size()));
  }
  return batch;
}

std::string label(const rnnx::Model& model, const Batch& batch) {
  const rnnx_model_info& info = model.info();
  const size_t rows = batch.offsets.size() - 1, classes = info.label_count;
  rnnx::Session session(model);
  const rnnx::Outputs outputs =
      session.run(rows, {{info.inputs[0]->name, batch.ids, batch.offsets}});

  std::string text;
  const float* scores = outputs[info.outputs[0]->name].data<float>();
  for (size_t row = 0; row < rows; ++row, scores += classes) {
    text += info.labels[std::max_element(scores, scores + classes) - scores];
    text += '\n';
  }
  return text;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) throw std::runtime_error("usage: threads BUNDLE [ENGINE] < IDS");
  rnnx::Options options;
  options.engine = count > 2 ? arguments[2] : "auto";
  const rnnx::Model model(arguments[1], options);
  const rnnx_tensor_info& scores = *model.info().outputs[0];
  if (scores.time_axis || static_cast<size_t>(scores.item_size) != model.info().label_count) {
    throw std::runtime_error("give the bundle of a classifier that has labels");
  }

  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  std::vector<std::future<std::string>> parts;
  for (size_t i = 0; i < kThreads; ++i) {
    parts.push_back(
        std::async(std::launch::async, label, std::cref(model),
                   parse(lines, lines.size() * i / kThreads, lines.size() * (i + 1) / kThreads)));
  }
  for (std::future<std::string>& part : parts) std::cout << part.get();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
