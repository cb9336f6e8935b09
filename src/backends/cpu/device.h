#pragma once

#include "backends/interface/device.h"

namespace isoline::backends::cpu {

std::shared_ptr<Device> make_device();

}  // namespace isoline::backends::cpu
