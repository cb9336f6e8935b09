#pragma once

#include "engine/options.h"

namespace isoline::engine {

// Whether a launcher has started this process as any rank but 0. It then has no Runtime.
bool is_follower();

// Loads this rank's share of the model, and runs what the leader asks for until that stops.
// Returns the exit status, and throws if any rank fails.
int follow(const Options& options);

}  // namespace isoline::engine
