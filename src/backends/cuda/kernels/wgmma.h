#pragma once

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/cuda/kernels/numbers.h"

namespace isoline::backends::cuda::kernels {

// Describes swizzled rows of 128 bytes to wgmma. They start at a multiple of 1,024, and `offset`
// may lie within the first. A transposed operand has its next 64 columns `slab_bytes` further on.
ISOLINE_DEVICE uint64_t descriptor_of(uint32_t offset, uint32_t slab_bytes = 16) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62U;
  constexpr uint64_t kToNextEightRows = uint64_t{8 * kRowBytes / 16} << 32U;
  return kSwizzled | kToNextEightRows | slab_bytes / 16 << 16U |
         (shared_address(offset) & 0x3FFFFU) / 16;
}

// Nothing carries into the high word, which so stays a constant.
ISOLINE_DEVICE constexpr uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32U << 32U | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

// By index: with a range-for, nvcc may leave the array in memory.
template <typename Registers, uint32_t kCount>
ISOLINE_DEVICE void pin(Registers (&all)[kCount]) {
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kCount; ++i) pin(all[i]);
}

// Runs the wgmmas that `issue` starts to their end, and other work meanwhile. These are all the
// registers that they use.
template <typename Issue, typename Meanwhile, typename... Registers>
ISOLINE_DEVICE void overlap_wgmmas(Issue issue, Meanwhile meanwhile, Registers&... registers) {
  (pin(registers), ...);
  begin_wgmmas();
  issue();
  commit_wgmmas();
  meanwhile();
  wait_for_wgmmas<0>();
  (pin(registers), ...);
}

template <typename Issue, typename... Registers>
ISOLINE_DEVICE void complete_wgmmas(Issue issue, Registers&... registers) {
  overlap_wgmmas(issue, [] {}, registers...);
}

}  // namespace isoline::backends::cuda::kernels
