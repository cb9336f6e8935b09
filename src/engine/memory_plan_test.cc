#include "engine/memory_plan.h"

#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/temporary_folder.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20U;
constexpr size_t kPositions = 10 * kBlockTokens;

Demand demand_of(Options options) {
  const test::TemporaryFolder folder;
  folder.write("config.json", R"({
    "model_type": "llama", "vocab_size": 100, "hidden_size": 256, "intermediate_size": 64,
    "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 640})");
  options.model = folder.path();
  options.dummy_weights = true;
  return {ModelSource(options), options};
}

// For a model that takes 100 MiB, and 1 MiB more for each block.
MemoryPlan plan(const Options& options, size_t available_mib) {
  Demand demand = demand_of(options);
  demand.footprint = {.weights = 90 * kMiB, .workspace = 10 * kMiB, .per_block = kMiB};
  return {demand, kPositions, options, available_mib * kMiB};
}

std::string refusal(const Options& options, size_t available_mib) {
  return test::error_of([&] { plan(options, available_mib); });
}

TEST(Demand, ABlockHoldsKeysAndValuesOfEveryLayerInTheChosenType) {
  constexpr size_t kElements = kBlockTokens * 2 * 3 * 2 * 64;
  EXPECT_EQ(demand_of({.dtype = DType::kBf16}).footprint.per_block, 2 * kElements);
  EXPECT_EQ(demand_of({.dtype = DType::kF32}).footprint.per_block, 4 * kElements);
  EXPECT_EQ(demand_of({.device = Device::kReference}).footprint.per_block, 4 * kElements);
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

TEST(MemoryPlan, RefusesWhatCannotFitWithTheNumbers) {
  EXPECT_THAT(refusal({}, 101), HasSubstr("need 102.0 MiB, and 101.0 MiB is available"));
  EXPECT_THAT(refusal({.kv_cache_memory_bytes = 61 * kMiB}, 160), HasSubstr("need 161.0 MiB"));
  EXPECT_THAT(refusal({.kv_cache_memory_bytes = kMiB - 1}, 160), HasSubstr("holds 0 tokens"));
  EXPECT_THAT(refusal({.max_model_len = kPositions + 1}, 999), HasSubstr("only 640 positions"));
}

}  // namespace
}  // namespace isoline::engine
