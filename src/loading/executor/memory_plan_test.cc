#include "loading/executor/memory_plan.h"

#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/temporary_folder.h"

namespace isoline::loading {
namespace {

using backends::kBlockTokens;
using Kind = backends::DeviceOptions::Kind;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20U;
constexpr size_t kPositions = 10 * kBlockTokens;

constexpr const char* kLlama = R"({
    "model_type": "llama", "vocab_size": 100, "hidden_size": 256, "intermediate_size": 64,
    "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 640})";

MemoryEstimate estimate_of(Options options, const char* config = kLlama) {
  const test::TemporaryFolder folder;
  folder.write("config.json", config);
  options.model = folder.path();
  options.dummy_weights = true;
  return {ModelSource(options), options};
}

// For a model that takes 100 MiB, and 1 MiB more for each block.
MemoryPlan plan(const Options& options, size_t available_mib, size_t state_blocks = 0) {
  MemoryEstimate estimate = estimate_of(options);
  estimate.footprint = {.weights = 90 * kMiB, .workspace = 10 * kMiB, .per_block = kMiB};
  estimate.footprint.state_blocks = estimate.capacity.state_blocks = state_blocks;
  return {estimate, kPositions, options, available_mib * kMiB};
}

std::string refusal(const Options& options, size_t available_mib, size_t state_blocks = 0) {
  return test::error_of([&] { plan(options, available_mib, state_blocks); });
}

TEST(MemoryEstimate, ABlockHoldsKeysAndValuesOfEveryLayerInTheChosenType) {
  constexpr size_t kElements = kBlockTokens * 2 * 3 * 2 * 64;
  EXPECT_EQ(estimate_of({.dtype = DType::kBf16}).footprint.per_block, 2 * kElements);
  EXPECT_EQ(estimate_of({.dtype = DType::kF32}).footprint.per_block, 4 * kElements);
  EXPECT_EQ(estimate_of({.device{Kind::kReference}}).footprint.per_block, 4 * kElements);
}

// Each of two layers has four heads of 16 KiB, and 3 by 512 floats for its convolution.
TEST(MemoryEstimate, AStateTakesWholeBlocksOfTheAttentionLayers) {
  constexpr const char* kHybrid = R"({
    "model_type": "qwen3_next", "vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 3,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64,
    "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_experts": 4,
    "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "max_position_embeddings": 640})";
  for (const Kind kind : {Kind::kCpu, Kind::kReference}) {
    Options options{.dtype = DType::kF32};
    options.device.kind = kind;
    const MemoryEstimate estimate = estimate_of(options, kHybrid);
    EXPECT_EQ(estimate.footprint.per_block, 64 * 1024);
    EXPECT_EQ(estimate.capacity.state_blocks, 3);
  }
}

TEST(MemoryPlan, GivesTheCacheHalfOfWhatIsFreeAfterLoading) {
  EXPECT_EQ(plan({}, 161).capacity.blocks, 30);
  EXPECT_EQ(plan({}, 161).max_model_len, kPositions);
}

TEST(MemoryPlan, GivesTheCacheWhatIsAskedFor) {
  EXPECT_EQ(plan({.kv_cache_memory_bytes = 60 * kMiB}, 160).capacity.blocks, 60);
}

TEST(MemoryPlan, PlansNoMoreCacheThanTheSequencesCanFill) {
  EXPECT_EQ(plan({.max_model_len = kBlockTokens + 1, .max_num_seqs = 3}, 999).capacity.blocks, 6);
}

TEST(MemoryPlan, ShortensTheContextToFitUnlessItsLengthWasAskedFor) {
  EXPECT_EQ(plan({}, 108).max_model_len, 4 * kBlockTokens);
  EXPECT_THAT(refusal({.max_model_len = 257}, 108),
              AllOf(HasSubstr("257 tokens needs 5.00 MiB"), HasSubstr("holds 256 tokens")));
}

TEST(MemoryPlan, PlansAStateForEachSequenceAndTwoSnapshotsIfTheyCanBeUsed) {
  Options options{.max_model_len = kBlockTokens + 1, .max_num_seqs = 3};
  EXPECT_EQ(plan(options, 999, 5).capacity.blocks, 3 * (2 + 3 * 5));
  options.enable_prefix_caching = false;
  EXPECT_EQ(plan(options, 999, 5).capacity.blocks, 3 * (2 + 5));
}

TEST(MemoryPlan, TheLongestSequenceLeavesRoomForItsState) {
  EXPECT_EQ(plan({}, 116, 5).max_model_len, 3 * kBlockTokens);
  EXPECT_THAT(refusal({.max_model_len = 193}, 116, 5),
              AllOf(HasSubstr("193 tokens needs 9.00 MiB"), HasSubstr("holds 192 tokens")));
  EXPECT_THAT(refusal({}, 106, 5), HasSubstr("need 107.0 MiB"));
  EXPECT_THAT(refusal({.kv_cache_memory_bytes = 4 * kMiB}, 160, 5), HasSubstr("holds 0 tokens"));
}

TEST(MemoryPlan, RefusesWhatCannotFitWithTheNumbers) {
  EXPECT_THAT(refusal({}, 101), HasSubstr("need 102.0 MiB, and 101.0 MiB is available"));
  EXPECT_THAT(refusal({.kv_cache_memory_bytes = 61 * kMiB}, 160), HasSubstr("need 161.0 MiB"));
  EXPECT_THAT(refusal({.kv_cache_memory_bytes = kMiB - 1}, 160), HasSubstr("holds 0 tokens"));
  EXPECT_THAT(refusal({.max_model_len = kPositions + 1}, 999), HasSubstr("only 640 positions"));
}

}  // namespace
}  // namespace isoline::loading
