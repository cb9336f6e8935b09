#pragma once

#include "backends/interface/device.h"

namespace isoline::backends::cpu {

// Native numerics differ only on a CPU with AMX.
std::shared_ptr<Device> make_device(bool is_native = false);

}  // namespace isoline::backends::cpu
