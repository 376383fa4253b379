#pragma once

#include <string_view>

#include "bundle/file.hpp"

namespace rnnx {

// An ONNX graph can name other files, which a runtime would then read. Throws Malformed if it does.
void check_self_contained(std::string_view graph);

// Appends the initializers of `plain` to a graph that is stored without them. Protobuf merges two
// messages that are written one after the other. Both must have passed check_self_contained.
Bytes with_weights(std::string_view weightless, std::string_view plain);

}  // namespace rnnx
