#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/flush_denormals.h"
#include "base/memory.h"
#include "base/portable_math.h"
#include "base/strings.h"
#include "support/numbers.h"

namespace isoline {
namespace {

using namespace isoline::test;

// Each float that ends in one of these is exact, a tie, or next to one, in either 16-bit format.
constexpr std::array kEndings{0x0000U, 0x0001U, 0x0FFFU, 0x1000U, 0x1001U, 0x2000U, 0x3000U,
                              0x4000U, 0x7FFFU, 0x8000U, 0x8001U, 0xEFFFU, 0xF000U, 0xFFFFU};

template <typename Check>
void for_floats_around_every_tie(const Check& check) {
  for (uint32_t high = 0; high <= 0xFFFF && !::testing::Test::HasFailure(); ++high) {
    for (const uint32_t low : kEndings) check(std::bit_cast<float>(high << 16U | low));
  }
}

#if defined(__aarch64__)
using CompilersHalf = __fp16;
#else
using CompilersHalf = _Float16;
#endif

TEST(Float16, EveryValueWidensAsTheCompilersDoesAndComesBack) {
  const FlushDenormals flush;  // Which must not reach float16's own subnormals.
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto half = static_cast<F16>(bits);
    const auto expected = static_cast<float>(std::bit_cast<CompilersHalf>(half));
    ASSERT_EQ(bits_of(to_float(half)), bits_of(expected)) << bits;
    ASSERT_TRUE(std::isnan(expected) || to_f16(expected) == half) << bits;
  }
}

TEST(Float16, RoundsAsTheCompilersDoes) {
  for_floats_around_every_tie([](float value) {
    const auto expected = static_cast<float>(static_cast<CompilersHalf>(value));
    ASSERT_EQ(bits_of(to_float(to_f16(value))), bits_of(expected)) << value;
  });
}

TEST(Bfloat16, RoundsToEightBitsAsTheCLibraryDoes) {
  for_floats_around_every_tie([](float value) {
    const double step = std::exp2(std::clamp(std::ilogb(value), -126, 127) - 7);
    const double rounded = std::nearbyint(value / step) * step;
    const float expected =
        std::abs(rounded) >= 0x1p128 ? std::copysign(kInf, value) : static_cast<float>(rounded);
    ASSERT_EQ(bits_of(to_float(to_bf16(value))), bits_of(expected)) << value;
  });
}

TEST(DType, RowsConvertAtAnyAlignment) {
  const std::vector<float> values{1.5F, -0.375F, kInf};
  for (const DType dtype : kDTypes) {
    std::vector<std::byte> bytes(1 + values.size() * size_of(dtype));
    std::vector<float> read(values.size());
    narrow(values, dtype, &bytes[1]);
    widen(dtype, &bytes[1], read);
    EXPECT_EQ(read, values);
  }
}

TEST(PortableMath, ExpAgreesWithTheCLibrary) {
  for (const double reach : {1e-9, 1.0, 30.0, 699.0}) {
    for (const double x : Numbers(0).ordinary(20'000, reach)) {
      ASSERT_NEAR(portable::exp(x) / std::exp(x), 1, 1e-14) << x;
    }
  }
  EXPECT_EQ(portable::exp(0), 1);
}

TEST(PortableMath, LogAgreesWithTheCLibrary) {
  for (const double reach : {1e-9, 1.0, 709.0}) {
    for (const double power : Numbers(0).ordinary(20'000, reach)) {
      const double x = std::exp(power);
      ASSERT_NEAR(portable::log(x), std::log(x), 1e-14 * std::abs(power)) << x;
    }
  }
  EXPECT_EQ(portable::log(1), 0);
}

TEST(PortableMath, SinCosAgreesWithTheCLibrary) {
  for (const double reach : {1e-9, 7.0, 1e4, 0x1p26}) {
    for (const double angle : Numbers(0).ordinary(20'000, reach)) {
      ASSERT_NEAR(portable::sincos(angle).sin, std::sin(angle), 1e-14) << angle;
      ASSERT_NEAR(portable::sincos(angle).cos, std::cos(angle), 1e-14) << angle;
    }
  }
}

TEST(ParseNumber, TakesOnlyAWholeTextThatFits) {
  EXPECT_EQ(parse_number<int>("-12"), -12);
  EXPECT_EQ(parse_number<double>("2.5e1"), 25);
  for (const char* text : {"", " 1", "1 ", "1x", "-1", "256"}) {
    EXPECT_EQ(parse_number<uint8_t>(text), std::nullopt) << text;
  }
}

TEST(FormatBytes, PicksABinaryUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(size_t{20} << 30U), "20.0 GiB");
  EXPECT_EQ(format_bytes(size_t{1} << 51U), "2048.0 TiB");
}

}  // namespace
}  // namespace isoline
