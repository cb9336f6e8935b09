#pragma once

#include "engine/options.h"

namespace isoline::engine {

// Settles which device runs the model. Call it before any thread starts.
void choose_device(Options& options);

}  // namespace isoline::engine
