#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/flush_denormals.h"
#include "support/integer_calls.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

double level_of(const IntegerCall& call, size_t k, size_t channel) {
  constexpr std::array kFp4{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const int code = call.codes[k * kPanelWidth + channel];
  if (call.format.code == Code::kE2m1) return code < 8 ? kFp4[code] : -kFp4[code - 8];
  if (call.format.code == Code::kIq4) return checkpoint::kIq4Levels[code] - 128;
  if (call.format.has_offsets) return code;
  const size_t group = k / call.length() / call.blocks_per_group;
  return code - (call.format.has_zeros ? call.zeros[group * kPanelWidth + channel]
                                       : static_cast<int>(call.levels() / 2));
}

// Takes one residual term out of `left`, as quant_blocks.h says, and returns its matmul with the
// panel.
std::vector<float> multiply_term(const IntegerCall& call, std::span<float> left) {
  std::vector<float> sums(kPanelWidth);
  const bool in_super_blocks = call.format.blocks_per_scale > 1;
  for (size_t block = 0; block < call.blocks; block += call.format.blocks_per_scale) {
    const size_t first = block * call.length();
    const size_t end = std::min(block + call.format.blocks_per_scale, call.blocks) * call.length();
    float largest = 0;
    for (size_t k = first; k < end; ++k) {
      const float pair = limits_pairs(call.format.code) ? left[k] + left[k ^ 1U] : 0;
      largest = std::max({largest, std::abs(left[k]), std::abs(pair)});
    }
    const float step = largest / 127;
    std::array<double, kPanelWidth> dots{};
    float minus_sum = 0;
    for (size_t k = first; k < end && largest >= kNegligibleInput; ++k) {
      const float code = std::rint(left[k] * (127 / largest));
      left[k] -= code * step;
      minus_sum -= code;
      for (size_t i = 0; i < kPanelWidth; ++i) {
        const bool is_scaled = in_super_blocks && call.format.has_sub_scales;
        const int sub_scale =
            is_scaled ? call.sub_scales[k / call.length() * kPanelWidth + i] - 128 : 1;
        dots[i] += code * level_of(call, k, i) * sub_scale;
      }
    }
    for (size_t i = 0; i < kPanelWidth; ++i) {
      const auto own = [&](const std::vector<float>& floats, const std::vector<uint8_t>& bytes) {
        const size_t group = block / call.blocks_per_group;
        const float stored = floats[(group - group % call.groups_per_scale()) * kPanelWidth + i];
        const auto sub_scale = static_cast<float>(bytes[group * kPanelWidth + i] - 128);
        return call.format.has_sub_scales && !in_super_blocks ? stored * sub_scale : stored;
      };
      sums[i] =
          std::fma(static_cast<float>(dots[i]), own(call.scales, call.sub_scales) * step, sums[i]);
      if (call.format.has_offsets)
        sums[i] = std::fma(own(call.offsets, call.sub_offsets), step * minus_sum, sums[i]);
    }
  }
  return sums;
}

std::vector<float> defined_sums(IntegerCall call) {
  std::vector<float> result;
  for (size_t row = 0; row < call.rows; ++row) {
    const auto left = std::span(call.x).subspan(row * call.depth(), call.depth());
    checkpoint::rotate(left.first(call.rotated_places));
    std::vector<float> sums = multiply_term(call, left);
    for (size_t term = 1; term < call.terms; ++term) {
      std::ranges::transform(sums, multiply_term(call, left), sums.begin(), std::plus());
    }
    for (size_t i = 0; i < kPanelWidth; ++i) {
      if (!call.factors.empty()) sums[i] *= call.factors[i];
      result.push_back(call.start.empty() ? sums[i] : sums[i] + call.start[result.size()]);
    }
  }
  return result;
}

class IntegerKernelTest : public ::testing::TestWithParam<const Kernels*> {
 protected:
  IntegerCall ordinary_call(size_t rows, size_t most_blocks = 5) {
    return IntegerCall::random(
        numbers, rows, [&](size_t count) { return numbers.ordinary(count); }, most_blocks);
  }

  const Kernels& kernels = *GetParam();
  const FlushDenormals flush;
  Numbers numbers{0};
};

INSTANTIATE_TEST_SUITE_P(EverySet, IntegerKernelTest, ::testing::ValuesIn(supported_kernels()),
                         [](const auto& each) { return each.param->name; });

TEST_P(IntegerKernelTest, MatmulIsAChainOfExactSumsOverBlocks) {
  for (size_t trial = 0; trial < 400; ++trial) {
    const IntegerCall call = ordinary_call(1 + trial % (trial < 100 ? 50 : 7));
    ASSERT_EQ(bits_of(call.run(kernels)), bits_of(defined_sums(call))) << "trial " << trial;
  }
}

// Kernels cut such a matmul up in both directions.
TEST_P(IntegerKernelTest, ManyRowsAndBlocksMakeTheSameChain) {
  for (size_t trial = 0; trial < 60; ++trial) {
    const IntegerCall call = ordinary_call(30 + trial, 26);
    ASSERT_EQ(bits_of(call.run(kernels)), bits_of(defined_sums(call))) << "trial " << trial;
  }
}

// Two products of a byte and an input of 127 would pass 2^15, and so can a block of nibbles. Equal
// inputs are the worst case for pairs too: both round up from 63.5.
TEST_P(IntegerKernelTest, ExtremeCodesDoNotSaturate) {
  for (size_t trial = 0; trial < 200; ++trial) {
    IntegerCall call = ordinary_call(trial % 4 == 0 ? 32 : 2 + trial % 6);
    call.rotated_places = 0;
    const size_t top = call.levels() - 1;
    const std::array extremes{size_t{0}, top, top / 2};  // The last is FP4's largest.
    for (size_t i = 0; i < call.x.size(); ++i) call.x[i] = i / call.depth() % 2 == 0 ? 1 : -1;
    for (size_t i = 0; i < call.codes.size(); ++i) {
      call.codes[i] = static_cast<uint8_t>(extremes[i % kPanelWidth % 3]);
    }
    for (size_t i = 0; i < call.zeros.size(); ++i) {
      call.zeros[i] = static_cast<uint8_t>(extremes[i % 2]);
    }
    ASSERT_EQ(bits_of(call.run(kernels)), bits_of(defined_sums(call))) << "trial " << trial;
  }
}

TEST_P(IntegerKernelTest, TiesRoundToEvenAndNegligibleBlocksToZero) {
  for (size_t trial = 0; trial < 30; ++trial) {
    IntegerCall call = ordinary_call(4);
    call.start.clear();
    call.rotated_places = 0;
    for (size_t i = 0; i < call.x.size(); ++i) {
      constexpr std::array kUnits{1.0F, 0.0F, 0x1p-107F, 0x1p-126F};
      const float steps = i % call.length() == 0 ? 127 : static_cast<float>(i % 41) - 20.5F;
      call.x[i] = steps * kUnits[i / call.depth()];
    }
    const std::vector<float> sums = call.run(kernels);
    ASSERT_EQ(sums, defined_sums(call)) << "trial " << trial;
    ASSERT_THAT(std::vector(sums.begin() + kPanelWidth, sums.end()), ::testing::Each(0));
  }
}

TEST_P(IntegerKernelTest, ANanOrAnInfinityStaysInItsRow) {
  for (size_t trial = 0; trial < 90; ++trial) {
    IntegerCall call = ordinary_call(trial % 4 == 0 ? 32 : 1 + trial % 13);
    std::vector<float> expected = call.run(kernels);
    const size_t row = numbers.below(call.rows);
    call.x[row * call.depth() + numbers.below(call.depth())] =
        std::array{kNan, kInf, -kInf}[trial % 3];
    std::fill_n(&expected[row * kPanelWidth], kPanelWidth, kNan);
    ASSERT_EQ(bits_of(call.run(kernels)), bits_of(expected)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
