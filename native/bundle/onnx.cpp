// Walks protobuf's wire format, into every field of onnx.proto that can lead to a tensor.
#include "bundle/onnx.hpp"

#include <algorithm>
#include <deque>
#include <vector>

#include "bundle/error.hpp"

namespace rnnx {
namespace {

enum Message { kModel, kTraining, kFunction, kGraph, kNode, kAttribute, kSparse, kTensor };
enum Wire { kVarint = 0, kEightBytes = 1, kDelimited = 2, kFourBytes = 5 };

constexpr struct {
  Message parent;
  uint32_t field;
  Message child;
} kChildren[] = {
    {kModel, 7, kGraph},         {kModel, 20, kTraining},   {kModel, 25, kFunction},
    {kTraining, 1, kGraph},      {kTraining, 2, kGraph},    {kFunction, 7, kNode},
    {kFunction, 11, kAttribute}, {kGraph, 1, kNode},        {kGraph, 5, kTensor},
    {kGraph, 15, kSparse},       {kNode, 5, kAttribute},    {kAttribute, 5, kTensor},
    {kAttribute, 6, kGraph},     {kAttribute, 10, kTensor}, {kAttribute, 11, kGraph},
    {kAttribute, 22, kSparse},   {kAttribute, 23, kSparse}, {kSparse, 1, kTensor},
    {kSparse, 2, kTensor},
};
constexpr uint32_t kModelGraph = 7, kInitializer = 5, kOpType = 4, kExternalData = 13;
constexpr int kDeepest = 100;  // This is the limit of protobuf's own parser.

std::string_view take(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) malformed("a field runs past its message");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = uint8_t(take(bytes, 1)[0]);
    value |= uint64_t(byte & 127) << shift;
    if (byte < 128) return value;
  }
  malformed("a number is too long");
}

// Calls `visit` with the number and the contents of each length-delimited field.
void for_each_field(std::string_view bytes, const auto& visit) {
  while (!bytes.empty()) {
    const auto tag = uint32_t(take_varint(bytes));  // protobuf also drops the high bits.
    const uint32_t wire = tag & 7;
    if (wire == kVarint) {
      take_varint(bytes);
    } else if (wire == kEightBytes || wire == kFourBytes) {
      take(bytes, wire == kFourBytes ? 4 : 8);
    } else if (wire != kDelimited) {
      malformed("it is not ONNX");
    } else {
      visit(tag >> 3, take(bytes, take_varint(bytes)));
    }
  }
}

void walk(std::string_view bytes, Message message, int depth) {
  if (depth > kDeepest) malformed("it nests more than ", kDeepest, " deep");
  for_each_field(bytes, [&](uint32_t field, std::string_view value) {
    // EPContext is ONNX Runtime's node for a compiled graph, which may be in a file.
    if ((message == kTensor && field == kExternalData) ||
        (message == kNode && field == kOpType && value == "EPContext")) {
      malformed("it refers to another file, and must be self-contained");
    }
    for (const auto& edge : kChildren) {
      if (edge.parent == message && edge.field == field) walk(value, edge.child, depth + 1);
    }
  });
}

std::string field_header(uint32_t field, size_t size) {
  std::string header(1, char(field << 3 | kDelimited));
  for (; size >= 128; size >>= 7) header += char(size | 128);
  return header + char(size);
}

}  // namespace

void check_self_contained(std::string_view graph) {
  // ONNX Runtime would read this as its own format, whatever else it looks like.
  if (graph.size() >= 8 && graph.substr(4, 4) == "ORTM") malformed("it is not ONNX");
  walk(graph, kModel, 0);
}

Bytes with_weights(std::string_view weightless, std::string_view plain) {
  std::deque<std::string> headers;
  std::vector<std::string_view> parts{weightless};
  for_each_field(plain, [&](uint32_t outer, std::string_view graph) {
    if (outer != kModelGraph) return;
    for_each_field(graph, [&](uint32_t inner, std::string_view tensor) {
      if (inner != kInitializer) return;
      const std::string own = field_header(inner, tensor.size());
      parts.push_back(headers.emplace_back(field_header(outer, own.size() + tensor.size()) + own));
      parts.push_back(tensor);
    });
  });
  Bytes joined;
  for (const std::string_view part : parts) joined.size += part.size();
  joined.data = std::make_unique<char[]>(joined.size + 1);
  char* end = joined.data.get();
  for (const std::string_view part : parts) end = std::ranges::copy(part, end).out;
  return joined;
}

}  // namespace rnnx
