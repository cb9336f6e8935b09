// The emulator's fragments lie as NVIDIA's own CuTe says that the hardware's do.

#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "emulator/warp_ops.h"

namespace isoline::emulator {
namespace {

using namespace backends::cuda;

// CuTe maps a lane and an element to a column-major index: (m, k) in A, (n, k) in B, (m, n) in C.
template <typename Instruction>
void expect_the_fragments_of(int per_register) {
  using Traits = cute::MMA_Traits<Instruction>;
  const typename Traits::ALayout a;
  const typename Traits::BLayout b;
  const typename Traits::CLayout c;
  for (int lane = 0; lane < 32; ++lane) {
    for (int e = 0; e < cute::size<1>(a); ++e) {
      const auto [m, k] = place_in_a(lane, e, per_register);
      ASSERT_EQ(a(lane, e), m + 16 * k);
    }
    for (int e = 0; e < cute::size<1>(b); ++e) {
      const auto [k, n] = place_in_b(lane, e, per_register);
      ASSERT_EQ(b(lane, e), n + 8 * k);
    }
    for (int e = 0; e < 4; ++e) {
      const auto [m, n] = place_in_c(lane, e);
      ASSERT_EQ(c(lane, e), m + 16 * n);
    }
  }
}

TEST(Fragments, OfEveryMmaAreCutes) {
  expect_the_fragments_of<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  expect_the_fragments_of<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  expect_the_fragments_of<cute::SM80_16x8x32_S32U8S8S32_TN>(4);
  expect_the_fragments_of<cute::SM80_16x8x16_S32U8S8S32_TN>(4);
}

// CuTe numbers the bits that are moved. Each 16-bit element here holds its own number.
template <typename Instruction>
void expect_the_moves_of(WarpOp op) {
  const typename cute::Copy_Traits<Instruction>::SrcLayout source;
  const typename cute::Copy_Traits<Instruction>::DstLayout destination;
  std::array<LaneInput, kWarpSize> in{};
  for (int lane = 0; lane < 32; ++lane) {
    for (int e = 0; e < 8; ++e) in[lane].a[e / 2] |= source(lane, 16 * e) / 16 << (e % 2 * 16);
  }
  std::array<Words4, kWarpSize> out{};
  perform(op, kHopperClass, in, out);
  for (int lane = 0; lane < 32; ++lane) {
    for (int e = 0; e < 8; ++e) {
      ASSERT_EQ(out[lane][e / 2] >> (e % 2 * 16) & 0xFFFFU, destination(lane, 16 * e) / 16);
    }
  }
}

TEST(Fragments, OfLdmatrixAreCutes) {
  expect_the_moves_of<cute::SM75_U32x4_LDSM_N>(WarpOp::kLoadMatrices);
  expect_the_moves_of<cute::SM75_U16x8_LDSM_T>(WarpOp::kLoadTransposed);
}

}  // namespace
}  // namespace isoline::emulator
