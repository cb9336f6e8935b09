#pragma once

#include "loading/options.h"

namespace isoline::loading {

// Whether a launcher has started this process as any rank but 0. It then has no Executor.
bool is_follower();

// Loads this rank's share of the model, and runs what the leader asks for until that stops.
// Calls `on_joined` once the ranks have agreed on the model. Returns the exit status, and throws if
// any rank fails.
int follow(const Options& options, const std::function<void()>& on_joined);

}  // namespace isoline::loading
