#pragma once

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/cuda/kernels/numbers.h"

// What the bytes of quantized weights stand for.
namespace isoline::backends::cuda::kernels {

// Four codes in the low 16 bits, as bytes above symmetric_zero. FP4's values are doubled.
ISOLINE_DEVICE uint32_t look_up_levels(WeightKind kind, uint32_t codes) {
  const Words4 levels = kind == WeightKind::kFp4
                            ? Words4{0x0F0E'0D0CU, 0x1814'1210U, 0x090A'0B0CU, 0x0004'0608U}
                            : Words4{0x3F2D'1801U, 0x766A'5D4FU, 0xA699'8D81U, 0xF1D9'C5B5U};
  const uint32_t lower = permute_bytes(levels[0], levels[1], codes & 0x7777U);
  const uint32_t upper = permute_bytes(levels[2], levels[3], codes & 0x7777U);
  return permute_bytes(lower, upper, 0x3210U | (codes & 0x8888U) >> 1U);
}

ISOLINE_DEVICE float value_of_sub_scale(uint32_t byte) {
  return float_of(kShifterBits + byte) - float_of(kShifterBits + 128);
}

}  // namespace isoline::backends::cuda::kernels
