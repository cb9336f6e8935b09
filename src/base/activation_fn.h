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
  kSignedRoot,  // sign(x) * sqrt(max(|x|, kLeastRadicand))
};

inline constexpr float kQuickGeluSlope = 1.702F;
inline constexpr float kLeastRadicand = 1e-6F;

}  // namespace isoline
