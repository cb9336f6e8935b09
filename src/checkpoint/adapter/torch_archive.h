#pragma once

#include "checkpoint/adapter/held_tensor.h"

namespace isoline::checkpoint {

// The vectors and matrices in a file that torch.save wrote, up to `most_bytes` of them.
HeldTensors read_torch_archive(const File& file, size_t most_bytes);

}  // namespace isoline::checkpoint
