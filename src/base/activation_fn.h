#pragma once

#include <cstdint>

namespace isoline {

enum class ActivationFn : uint8_t { kIdentity, kSilu, kSigmoid, kGelu, kGeluByTanh };

}  // namespace isoline
