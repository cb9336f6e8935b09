#pragma once

#include "engine/options.h"

namespace isoline::engine {

// Settles which device runs the model, and for an accelerator which plug-in, and sets the variables
// that it needs. Fails with what to install. Call it before any thread starts.
void choose_device(Options& options);

}  // namespace isoline::engine
