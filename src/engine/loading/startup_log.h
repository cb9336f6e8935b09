#pragma once

#include "engine/loading/runtime.h"

namespace isoline::engine {

// Says what has been loaded in this many seconds, where it runs, and how the memory is spent.
void log_startup(Runtime& runtime, double seconds);

}  // namespace isoline::engine
