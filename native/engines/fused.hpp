// The engines `cpu` and `cuda`, which run a network's description.
#pragma once

#include "engines/engine.hpp"

namespace rnnx {

// Returns the bundle's network, or throws with the reason why export could not describe one.
const Network& network_of(const Bundle& bundle);

// The network's tensors must match the manifest's.
std::unique_ptr<const Engine> open_fused(const Manifest& manifest, Network network, bool cuda,
                                         const rnnx_options& options);

}  // namespace rnnx
