#pragma once

#include "loading/options.h"

namespace isoline::loading {

// Settles which device runs the model. Call it before any thread starts.
void choose_device(Options& options);

// If no device was named and this machine's GPU can serve the model, chooses it. If there is a GPU
// that cannot, logs why.
void prefer_gpu(Options& options);

}  // namespace isoline::loading
