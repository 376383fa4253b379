// Checks an engine on the reference outputs of a bundle. Each function throws unless every output
// is within its tolerance. `engine` is the engine's name, for the message.
#pragma once

#include "engines/streams.hpp"

namespace rnnx {

// Runs the reference inputs on one code path.
void check_references(const Bundle& bundle, const CodePath& path, const char* engine);

// Pushes rows of the reference inputs to a stream, in pieces.
void check_pushes(const Bundle& bundle, const StreamForm& form, Session& session,
                  const char* engine);

}  // namespace rnnx
