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

const backends::Rounding kBf16{DType::kBf16, DType::kBf16, DType::kBf16};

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

TEST(Cost, MultipliesByTheChosenExpertsAndReadsThoseThatAStepMeets) {
  constexpr double kExpert = 3 * 37 * 13;
  constexpr double kOthers = kQkv + 40 * 37 + 5 * 37 + kHead;
  const graph::Graph graph = test::TinyDecoder::build({.layers = 1, .moe = {5, 2}});
  const Workload workload{kDecode, 3, 0, 1};
  const Cost cost(graph, kBf16, workload);
  EXPECT_EQ(cost.bytes, 2 * (kOthers + 2 * kExpert + 3 * kCachedPerKey));
  EXPECT_EQ(cost.flops, 3 * (2 * (kOthers + 2 * kExpert) + kFlopsPerKey));
  const Cost spread(graph, kBf16, workload, 4.5);
  EXPECT_EQ(spread.bytes, cost.bytes + 2 * 2.5 * kExpert);
  EXPECT_EQ(spread.flops, cost.flops);
}

// Its 2 + 2 heads of 7 and 4 heads of 11 make 72 channels, of which 3 tokens are kept.
TEST(Cost, AStateIsReadAndWrittenOnceAStepAtAnyDepth) {
  constexpr double kHistory = 3 * 72;
  constexpr double kState = 4 * 7 * 11;
  constexpr double kOwn = 37 * (72 + 44 + 8) + 44 * 37 + 3 * 37 * 75 + kHead;
  const graph::Graph graph = test::TinyDecoder::build({.layers = 1, .delta = {0b1}});
  const Cost decode(graph, kBf16, {kDecode, 3, 1000, 2});
  EXPECT_EQ(decode.bytes, 2 * (2 * kOwn + 3 * 2 * 4 * (kHistory + kState)));
  EXPECT_EQ(decode.flops, 3 * 2 * (2 * kOwn + 2 * kHistory + 6 * kState));
  EXPECT_EQ(Cost(graph, kBf16, {kPrefill, 3, 0, 50}).bytes, decode.bytes / 2);
}

TEST(Cost, TakesAsLongAsTheScarcerResource) {
  const Cost cost(test::TinyDecoder::build({}), kBf16, {kDecode, 1, 0, 1});
  const backends::Limits slow_memory{.bytes_per_second = cost.bytes / 4, .flops = cost.flops};
  const backends::Limits slow_cores{.bytes_per_second = cost.bytes, .flops = cost.flops / 2};
  EXPECT_TRUE(cost.is_memory_bound(slow_memory));
  EXPECT_EQ(cost.seconds(slow_memory), 4);
  EXPECT_FALSE(cost.is_memory_bound(slow_cores));
  EXPECT_EQ(cost.seconds(slow_cores), 2);
}

}  // namespace
}  // namespace isoline::measure
