#pragma once

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {

// A second stream, which is of use only while a CUDA graph is captured.
struct SideStream {
  Stream stream;
  Event event = stream.make_event();
};

// Launches a whole step. A short one waits more for launches than for memory, so its row ops are
// fused, and with a `side` stream, what does not depend on the launch before it runs beside that.
// `adapted` says which groups the step's adapters change.
void launch_step(const Program& program, const Bucket& bucket, const std::vector<bool>& adapted,
                 const SideStream* side);

}  // namespace isoline::backends::cuda
