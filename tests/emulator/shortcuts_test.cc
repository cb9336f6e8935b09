// The kernels' short ways to a number give the bits of the plain ones.

#include <gtest/gtest.h>

#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/attention_fetch.h"

namespace isoline::backends::cuda::kernels {
namespace {

TEST(Silu, HasTheBitsOfItsDivisionForEveryModerateFloat) {
  uint32_t differences = 0;
  for (const float sign : {1.0F, -1.0F}) {
    for (uint32_t bits = bits_of(kLeastModerate); bits <= bits_of(kMostModerate); ++bits) {
      const float x = sign * float_of(bits);
      differences += silu_of_moderate(x) != activate(ActivationFn::kSilu, x) ? 1 : 0;
    }
  }
  EXPECT_EQ(differences, 0);
}

// The host reads E5M2's infinities as NaNs, and never writes them.
template <DType kType, DType kCache>
void expect_exact_widening() {
  for (uint32_t i = 0; i < 4 * 256; ++i) {
    const uint32_t place = i / 256;
    const std::byte code{static_cast<uint8_t>(i)};
    float expected = 0;
    isoline::widen(kCache, &code, std::span(&expected, 1));
    const Words2 pairs = widen_float8<kType, kCache>(
        std::rotl(0x7F'FF'80'00U | i % 256, 8 * static_cast<int>(place)));
    const float actual = widen(kType, pairs[place / 2] >> (place % 2 * 16));
    EXPECT_TRUE(std::isnan(expected) ? !std::isfinite(actual)
                                     : bits_of(actual) == bits_of(expected))
        << i;
  }
}

TEST(Fp8Cache, WidensEveryCodeExactlyWhateverItsNeighbours) {
  expect_exact_widening<DType::kBf16, DType::kE4m3>();
  expect_exact_widening<DType::kF16, DType::kE4m3>();
  expect_exact_widening<DType::kBf16, DType::kE5m2>();
  expect_exact_widening<DType::kF16, DType::kE5m2>();
}

}  // namespace
}  // namespace isoline::backends::cuda::kernels
