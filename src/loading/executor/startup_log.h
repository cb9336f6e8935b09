#pragma once

#include "loading/executor/executor.h"

namespace isoline::loading {

// Says what has been loaded in this many seconds, where it runs, and how the memory is spent.
void log_startup(Executor& executor, double seconds);

}  // namespace isoline::loading
