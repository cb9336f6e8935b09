#pragma once

#include <cstdint>

namespace isoline {

enum class ActivationFn : uint8_t {
  kIdentity,
  kSilu,
  kSigmoid,
  kGelu,
  kGeluByTanh,
  kQuickGelu,  // x * sigmoid(kQuickGeluSlope * x)
  kTanh,
};

inline constexpr float kQuickGeluSlope = 1.702F;

}  // namespace isoline
