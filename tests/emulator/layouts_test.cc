// The emulator's fragments lie as NVIDIA's own CuTe says that the hardware's do.

#include <gtest/gtest.h>

#pragma GCC diagnostic push  // CuTe turns warnings on.
#include <cute/tensor.hpp>
#pragma GCC diagnostic pop

#include "backends/cuda/kernels/wgmma.h"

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

TEST(Fragments, OfWgmmaAreThoseOfMmaForEachWarpAndOctet) {
  const cute::GMMA::ALayout_64x16 a;
  const cute::GMMA::CLayout_64x128 c;
  for (int thread = 0; thread < 128; ++thread) {
    for (int e = 0; e < 8; ++e) {
      const auto [m, k] = place_in_a(thread % 32, e, 2);
      ASSERT_EQ(a(thread, e), thread / 32 * 16 + m + 64 * k);
    }
    for (int e = 0; e < 64; ++e) {
      const auto [m, n] = place_in_c(thread % 32, e % 4);
      ASSERT_EQ(c(thread, e), thread / 32 * 16 + m + 64 * (e / 4 * 8 + n));
    }
  }
}

// The layout is of 128 rows or columns by a depth of 64. CuTe cannot fill in the address on a host.
template <cute::GMMA::Major kMajor, typename Layout>
void expect_the_descriptors_of(Layout layout, uint32_t slab_bytes, uint32_t step_bytes) {
  using namespace cute;
  alignas(1024) static std::array<bfloat16_t, size_t{128} * 64> memory;
  const Tensor all = make_tensor(make_smem_ptr(memory.data()), layout);
  const uint64_t theirs =
      GMMA::make_gmma_desc<kMajor>(local_tile(all, Shape<_128, _16>{}, make_coord(0, 0)));
  ASSERT_EQ(kernels::descriptor_of(0, slab_bytes) >> 16U, theirs >> 16U);
  for (int i = 0; i < 128 * 64; ++i) {
    const int k = i / 128;
    const uint64_t ours =
        kernels::advanced(kernels::descriptor_of(0, slab_bytes), k / 16 * step_bytes);
    ASSERT_EQ(address_in(ours, kMajor == GMMA::Major::MN, i % 128, k % 16) - kFirstSharedAddress,
              2 * (&all(i % 128, k) - memory.data()));
  }
}

TEST(Descriptors, AreCutesAndNameTheSameElements) {
  using namespace cute;
  constexpr Shape<_128, _64> kShape;
  expect_the_descriptors_of<GMMA::Major::K>(
      tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>{}, kShape), 16, 32);
  expect_the_descriptors_of<GMMA::Major::MN>(
      tile_to_shape(GMMA::Layout_MN_SW128_Atom<bfloat16_t>{}, kShape, Step<_2, _1>{}), 8192, 2048);
}

}  // namespace
}  // namespace isoline::emulator
