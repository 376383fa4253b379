// The engines `cpu` and `cuda`, which run a network's description.
#pragma once

#include "adapters/adapter.hpp"

namespace rnnx::adapters {

// For a network that has no bundle.
Manifest manifest_of(const Signature& signature);

// The network fits the manifest.
std::unique_ptr<const Adapter> open_fused(const Manifest& manifest, Network network, bool cuda,
                                          const rnnx_options& options);

}  // namespace rnnx::adapters
