#pragma once

#include "backends/interface/device.h"

namespace isoline::backends::cuda {

// The variables for tuning, such as ISOLINE_CUDA_TILE, are read here.
std::shared_ptr<Device> make_device(bool is_portable);

}  // namespace isoline::backends::cuda
