#include "backends/cpu/kernels/kernels.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/kernel_calls.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsNan;

constexpr double kRounding = 0x1p-24;  // The most that one float operation errs by, relatively.
constexpr size_t kLongestRow = 50;     // Rows up to this have every tail of every vector width.

std::vector<float> by_definition(const PanelGemm& p) {
  std::vector<float> sums = p.start;
  sums.resize(p.rows * kPanelWidth);
  for (size_t i = 0; i < sums.size(); ++i) {
    for (size_t step = 0; step < p.depth; ++step) {
      const size_t k = interleave_of(p.panel_type) == 2 ? step ^ 1U : step;  // The odd one first.
      const float weight = p.weights[k * kPanelWidth + i % kPanelWidth] / gain_of(p.panel_type);
      sums[i] = std::fma(p.x[i / kPanelWidth * p.depth + k], weight, sums[i]);
    }
  }
  return sums;
}

class KernelTest : public ::testing::TestWithParam<const Kernels*> {
 protected:
  PanelGemm ordinary_matmul() {
    return PanelGemm::random(numbers, [&](size_t count) { return numbers.ordinary(count); });
  }

  std::vector<float> exponentials(const std::vector<float>& x) const {
    return written(x.size(), Encoding::kF32,
                   [&](Destination out) { kernels.exponentiate(x.data(), x.size(), 0, 1, out); });
  }

  std::vector<float> finish(Epilogue epilogue) const {
    return written(epilogue.rows * kPanelWidth, Encoding::kF32, [&](Destination out) {
      epilogue.out = out;
      epilogue.out_stride = kPanelWidth * sizeof(float);
      kernels.finish(epilogue);
    });
  }

  const Kernels& kernels = *GetParam();
  const FlushDenormals flush;
  Numbers numbers{0};
};

INSTANTIATE_TEST_SUITE_P(EverySet, KernelTest, ::testing::ValuesIn(supported_kernels()),
                         [](const auto& each) { return each.param->name; });

TEST_P(KernelTest, EqualsThePortableSetOnAwkwardValues) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    auto expected = exercise(*supported_kernels().front(), seed);
    for (const auto& [name, values] : exercise(kernels, seed)) {
      ASSERT_EQ(bits_of(values), bits_of(expected[name])) << name << ", seed " << seed;
    }
  }
}

TEST_P(KernelTest, MatmulIsAChainOfFusedMultiplyAdds) {
  for (int trial = 0; trial < 300; ++trial) {
    const PanelGemm p = ordinary_matmul();
    ASSERT_EQ(bits_of(p.run(kernels)), bits_of(by_definition(p))) << "trial " << trial;
  }
}

// A few rows decode in registers, and more decode a slice of 256 at a time.
TEST_P(KernelTest, Float8MatmulIsTheSameChain) {
  const auto draw = [&](size_t count) { return numbers.ordinary(count); };
  for (size_t rows = 1; rows <= 14; ++rows) {
    for (const size_t depth : {2, 4, 6, 10, 30, 64, 256, 258, 512, 590}) {
      const auto p = PanelGemm::random_float8(numbers, rows, depth, draw);
      ASSERT_EQ(bits_of(p.run(kernels)), bits_of(by_definition(p))) << rows << " by " << depth;
    }
  }
}

TEST_P(KernelTest, MatmulReadsEveryFloat8CodeInEitherHalfOfAPair) {
  const auto check = [&](const PanelGemm& p, size_t code) {
    std::vector<std::byte> panel(2 * kPanelWidth);
    const size_t at = code * 37 % panel.size();
    panel[at] = panel[at ^ 3U] = static_cast<std::byte>(code);
    float value = value_of(p.panel_type, code);
    if (p.panel_type == DType::kE4m3 && std::isnan(value)) value = code < 128 ? 480 : -480;
    const std::vector<float> sums = p.run(kernels, panel);
    for (size_t i = 0; i < sums.size(); ++i) {
      const float expected = i % kPanelWidth / 2 == at / 4 ? value / gain_of(p.panel_type) : 0;
      // E5M2's infinities, which nothing writes, may be read as such or as NaN.
      ASSERT_TRUE(std::isnan(expected) ? !std::isfinite(sums[i]) : sums[i] == expected)
          << name_of(p.panel_type) << " code " << code << " gives " << sums[i];
    }
  };
  for (const DType dtype : kFloat8Types) {
    for (const bool bf16_input : {false, true}) {
      for (const size_t rows : {1, 6, 7}) {
        const PanelGemm p{dtype, bf16_input, rows, 2, std::vector<float>(2 * rows, 1)};
        for (size_t code = 0; code < 256 && !HasFailure(); ++code) check(p, code);
      }
    }
  }
}

// Each step rounds a partial sum, which the sum of the terms' magnitudes bounds.
TEST_P(KernelTest, MatmulErrsByAtMostOneRoundingAStep) {
  for (int trial = 0; trial < 100; ++trial) {
    const PanelGemm p = ordinary_matmul();
    const std::vector<float> sums = p.run(kernels);
    for (size_t i = 0; i < sums.size(); ++i) {
      double exact = p.start.empty() ? 0 : p.start[i];
      double magnitude = std::abs(exact);
      for (size_t k = 0; k < p.depth; ++k) {
        const double term = double{p.x[i / kPanelWidth * p.depth + k]} *
                            p.weights[k * kPanelWidth + i % kPanelWidth];
        exact += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(sums[i], exact, static_cast<double>(p.depth) * kRounding * magnitude);
    }
  }
}

TEST_P(KernelTest, ANanStaysInItsRowOfAMatmul) {
  for (int trial = 0; trial < 30; ++trial) {
    PanelGemm p = ordinary_matmul();
    std::vector<float> expected = p.run(kernels);
    const size_t row = numbers.below(p.rows);
    p.x[row * p.depth + numbers.below(p.depth)] = kNan;
    std::fill_n(&expected[row * kPanelWidth], kPanelWidth, kNan);
    ASSERT_EQ(bits_of(p.run(kernels)), bits_of(expected));
  }
}

TEST_P(KernelTest, ExpIsWithinThreeUnitsInTheLastPlace) {
  std::vector<float> x = numbers.ordinary(200'000, 86);
  for (float& value : x) value = -std::abs(value);
  const std::vector<float> y = exponentials(x);
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = std::exp(double{x[i]});
    ASSERT_NEAR(y[i], exact, 3 * std::ldexp(0x1p-23, std::ilogb(exact))) << x[i];
  }
}

TEST_P(KernelTest, ExpIsExactAtItsEnds) {
  EXPECT_THAT(exponentials({0, -87, -1e30F, -kInf, kNan}), ElementsAre(1, 0, 0, 0, IsNan()));
}

// Six roundings' worth from each use of the exponential, and three operations.
TEST_P(KernelTest, SiluIsAccurateAndDoesNotOverflow) {
  constexpr size_t kRows = 500;
  std::vector<float> x = numbers.ordinary(kRows * kPanelWidth, 30);
  std::ranges::copy(std::array{0.0F, 1e-20F, 200.0F, 3e38F, -3e38F}, x.begin());
  const std::vector<float> ones(x.size(), 1);
  const std::vector<float> y = finish(
      {.rows = kRows, .sums = ones.data(), .gate = x.data(), .activation_fn = ActivationFn::kSilu});
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = x[i] / (1 + std::exp(-double{x[i]}));
    ASSERT_NEAR(y[i], exact, 15 * kRounding * std::abs(exact)) << x[i];
  }
}

// To the same tolerance as that.
TEST_P(KernelTest, GatesFollowTheirFormulas) {
  for (const ActivationFn fn : {ActivationFn::kSilu, ActivationFn::kSigmoid}) {
    for (size_t count = 1; count <= kLongestRow; ++count) {
      std::vector<float> gates = numbers.ordinary(count, 30);
      if (count % 5 == 0) gates.back() *= 1e36F;
      const std::vector<float> x = numbers.ordinary(count);
      const std::vector<float> y = written(count, Encoding::kF32, [&](Destination out) {
        kernels.glu(fn, INFINITY, 0, gates.data(), x.data(), count, out);
      });
      for (size_t i = 0; i < count; ++i) {
        const double gate = gates[i];
        const double exact = x[i] * (fn == ActivationFn::kSilu ? gate : 1) / (1 + std::exp(-gate));
        ASSERT_NEAR(y[i], exact, 15 * kRounding * std::abs(exact)) << gate;
      }
    }
  }
}

TEST_P(KernelTest, AddIsOneFusedMultiplyAddInPlace) {
  for (size_t count = 1; count <= kLongestRow; ++count) {
    const std::vector<float> a = numbers.ordinary(count);
    const std::vector<float> b = numbers.ordinary(count);
    std::vector<float> y = a;
    kernels.add(y.data(), b.data(), 0.3F, count, as_floats(y.data()));
    for (size_t i = 0; i < count; ++i) ASSERT_EQ(y[i], std::fma(b[i], 0.3F, a[i]));
  }
}

TEST_P(KernelTest, FinishAddsTheBiasAndThenTheResidual) {
  constexpr size_t kRows = 3;
  constexpr size_t kStride = kPanelWidth + 5;
  const std::vector<float> sums = numbers.ordinary(kRows * kPanelWidth);
  const std::vector<float> bias = numbers.ordinary(kPanelWidth);
  const std::vector<float> residual = numbers.ordinary(kRows * kStride);
  const std::vector<float> y = finish({.rows = kRows,
                                       .sums = sums.data(),
                                       .bias = bias.data(),
                                       .residual = residual.data(),
                                       .residual_stride = kStride});
  for (size_t i = 0; i < y.size(); ++i) {
    const size_t channel = i % kPanelWidth;
    ASSERT_EQ(y[i], sums[i] + bias[channel] + residual[i / kPanelWidth * kStride + channel]);
  }
}

TEST_P(KernelTest, EncodeRoundsAsTheScalarConversionsDoAndStopsAtTheEnd) {
  for (const Encoding encoding : {Encoding::kF32, Encoding::kBf16InF32, Encoding::kBf16,
                                  Encoding::kF16, Encoding::kE4m3, Encoding::kE5m2}) {
    for (size_t count = 1; count <= kLongestRow; ++count) {
      const std::vector<float> x = numbers.awkward(count);
      std::vector<float> expected(count + 16);
      std::ranges::transform(x, expected.begin(), [](float value) { return value * 0.5F; });
      expected = rounded_to(encoding == Encoding::kBf16InF32 ? DType::kBf16 : storage_of(encoding),
                            expected);
      const std::vector<float> y = written(expected.size(), encoding, [&](Destination out) {
        kernels.encode(x.data(), count, 0.5F, out);
      });
      ASSERT_EQ(bits_of(y), bits_of(expected));
    }
  }
}

TEST_P(KernelTest, EncodeRoundsToFloat8AsTheScalarConversionDoesAtEveryTie) {
  const std::vector<float> x = around_every_float8_tie();
  for (const Encoding encoding : kFloat8Encodings) {
    const std::vector<float> y = written(
        x.size(), encoding, [&](Destination out) { kernels.encode(x.data(), x.size(), 1, out); });
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(bits_of(y[i]), bits_of(round_to(storage_of(encoding), x[i]))) << x[i];
    }
  }
}

TEST_P(KernelTest, RmsNormFollowsItsFormula) {
  for (size_t count = 1; count <= kLongestRow; ++count) {
    const std::vector<float> x = numbers.ordinary(count);
    const std::vector<float> weight = numbers.ordinary(count);
    const std::vector<float> y = written(count, Encoding::kF32, [&](Destination out) {
      kernels.rms_norm(x.data(), weight.data(), count, 0.25F, out);
    });
    double mean = 0;
    for (const double value : x) mean += value * value / static_cast<double>(count);
    for (size_t i = 0; i < count; ++i) {
      // The root halves the ten roundings before it, and four follow.
      const double exact = x[i] / std::sqrt(mean + 0.25) * weight[i];
      ASSERT_NEAR(y[i], exact, 9 * kRounding * std::abs(exact));
    }
  }
}

TEST_P(KernelTest, RotateTurnsPairsInPlace) {
  for (size_t half = 1; half <= kLongestRow; ++half) {
    const std::vector<float> x = numbers.ordinary(2 * half);
    const std::vector<float> cos = numbers.ordinary(half);
    const std::vector<float> sin = numbers.ordinary(half);
    std::vector<float> y = x;
    kernels.rotate(y.data(), cos.data(), sin.data(), half, y.data());
    for (size_t j = 0; j < half; ++j) {
      const double a = x[j];
      const double b = x[half + j];
      ASSERT_NEAR(y[j], a * cos[j] - b * sin[j], 3 * kRounding);
      ASSERT_NEAR(y[half + j], b * cos[j] + a * sin[j], 3 * kRounding);
    }
  }
}

TEST_P(KernelTest, ReductionsSeeEveryElementAndNoMore) {
  for (size_t count = 1; count <= kLongestRow; ++count) {
    for (size_t at = 0; at < count; ++at) {
      std::vector<float> x(count, -3e38F);
      x.resize(count + 16, kInf);
      x[at] = -1;
      ASSERT_EQ(kernels.maximum(x.data(), count), -1);
      ASSERT_TRUE(kernels.all_finite(x.data(), count));
      written(count, Encoding::kF32, [&](Destination out) {
        ASSERT_EQ(kernels.exponentiate(x.data(), count, -1, 1, out), 1);
      });
      for (const float bad : {kInf, -kInf, kNan}) {
        x[at] = bad;
        ASSERT_FALSE(kernels.all_finite(x.data(), count));
      }
    }
  }
}

TEST_P(KernelTest, ANanReachesTheWholeOfANormAndOfASoftmax) {
  const std::vector<float> weight(21, 1);
  for (const Encoding encoding : kEncodings) {
    for (size_t at = 0; at < weight.size(); ++at) {
      std::vector<float> x = numbers.ordinary(weight.size());
      x[at] = std::bit_cast<float>(0xFFFF'FFFFU);  // Careless rounding would carry it to zero.
      const std::vector<float> y = written(x.size(), encoding, [&](Destination out) {
        const float max = kernels.maximum(x.data(), x.size());
        ASSERT_THAT(kernels.exponentiate(x.data(), x.size(), max, 1, out), IsNan());
        kernels.rms_norm(x.data(), weight.data(), x.size(), 1e-6F, out);
      });
      ASSERT_THAT(y, Each(IsNan()));
    }
  }
}

TEST_P(KernelTest, MergeWeighsPartsByTheirMaximaAndSkipsEmptyOnes) {
  struct Part {
    Softmax softmax;
    float value;
  };
  const std::array parts{Part{{-kInf, 0}, kNan}, Part{{-1, 2}, 3}, Part{{1, 5}, 7},
                         Part{{-kInf, 0}, kNan}, Part{{0, 11}, 13}};
  // More than a vector of rows. Each has its own offset, and starts from another of the parts.
  constexpr size_t kRows = 19;
  std::vector<Softmax> totals(kRows, {0, 0});
  std::vector<float> merged(kRows, kNan);
  for (size_t turn = 0; turn < parts.size(); ++turn) {
    std::vector<Softmax> softmax;
    std::vector<float> values;
    for (size_t row = 0; row < kRows; ++row) {
      const Part& part = parts[(turn + row) % parts.size()];
      softmax.push_back({part.softmax.max + static_cast<float>(row), part.softmax.sum});
      values.push_back(part.value);
    }
    kernels.merge({softmax.data(), values.data(), 1}, kRows, 1, {totals.data(), merged.data(), 1});
  }
  for (size_t row = 0; row < kRows; ++row) {
    EXPECT_EQ(totals[row].max, static_cast<float>(1 + row));
    EXPECT_FLOAT_EQ(totals[row].sum, 2 * std::exp(-2.0F) + 5 + 11 * std::exp(-1.0F));
    EXPECT_FLOAT_EQ(merged[row], 3 * std::exp(-2.0F) + 7 + 13 * std::exp(-1.0F));
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
