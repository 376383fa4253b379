#pragma once

#include "adapters/adapter.hpp"

namespace rnnx {

// Runs the bundle's probes on each of the adapter's paths, and fails unless all are within their
// tolerances.
void check_references(const Bundle& bundle, const Adapter& adapter, const char* engine);

}  // namespace rnnx
