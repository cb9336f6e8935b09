#include "measure/workload.h"

#include <gtest/gtest.h>

#include "support/tiny_decoder.h"

namespace isoline::measure {
namespace {

using enum Workload::Phase;

// The default shape has two layers of width 37, with 4 + 2 + 2 heads of 10 and an MLP of 75.
constexpr double kQkv = 37 * (40 + 20 + 20);
constexpr double kRestOfLayer = 40 * 37 + 3 * 37 * 75;
constexpr double kHead = 71 * 37;
constexpr double kWeights = 2 * (kQkv + kRestOfLayer) + kHead;
constexpr double kCachedPerKey = 20 + 20;
constexpr double kFlopsPerKey = 2 * (40 + 40);

constexpr backends::Rounding kBf16{DType::kBf16, DType::kBf16, DType::kBf16};

TEST(Cost, DecodeReadsTheWeightsOnceAStepHoweverManySequences) {
  const Cost cost(test::TinyDecoder::build({}), kBf16, {kDecode, 3, 100, 2});
  constexpr double kKeys = 3 * 2 * (101 + 102);
  EXPECT_EQ(cost.bytes, 2 * (2 * kWeights + kKeys * kCachedPerKey));
  EXPECT_EQ(cost.flops, 3 * 2 * 2 * kWeights + kKeys * kFlopsPerKey);
}

TEST(Cost, PrefillTakesOnlyItsLastTokenPastTheLastAttention) {
  const Cost cost(test::TinyDecoder::build({}), kBf16, {kPrefill, 1, 0, 10});
  EXPECT_EQ(cost.bytes, 2 * (kWeights + 2 * 10 * kCachedPerKey));
  EXPECT_EQ(cost.flops,
            2 * (10 * (2 * kQkv + kRestOfLayer) + kRestOfLayer + kHead) + 2 * 55 * kFlopsPerKey);
}

TEST(Cost, CountsOnlyTheKeysInAWindowAndWeightsAsTheyAreStored) {
  const Cost cost(test::TinyDecoder::build({.window = 8}), {}, {kDecode, 1, 100, 1});
  EXPECT_EQ(cost.bytes, 2 * kWeights + 4 * (8 + 101) * kCachedPerKey);
  EXPECT_EQ(cost.flops, 2 * kWeights + (8 + 101) * kFlopsPerKey);
}

TEST(Cost, TakesAsLongAsTheScarcerResource) {
  const Cost cost(test::TinyDecoder::build({}), kBf16, {kDecode, 1, 0, 1});
  const MachineLimits slow_memory{.bytes_per_second = cost.bytes / 4, .flops = cost.flops};
  const MachineLimits slow_cores{.bytes_per_second = cost.bytes, .flops = cost.flops / 2};
  EXPECT_TRUE(cost.is_memory_bound(slow_memory));
  EXPECT_EQ(cost.seconds(slow_memory), 4);
  EXPECT_FALSE(cost.is_memory_bound(slow_cores));
  EXPECT_EQ(cost.seconds(slow_cores), 2);
}

}  // namespace
}  // namespace isoline::measure
