#pragma once

#include "backends/interface/device.h"

namespace isoline::backends::cuda {

// ISOLINE_CUDA_TILE and ISOLINE_CUDA_GRAPHS are read here.
std::shared_ptr<Device> make_device(bool is_portable);

}  // namespace isoline::backends::cuda
