#include "engine/multimodal/encoder_cache_manager.h"

#include <gtest/gtest.h>

#include "backends/interface/patch_step.h"
#include "support/temporary_folder.h"

namespace isoline::engine {
namespace {

constexpr size_t kWidth = 64;  // Of a token's features.
constexpr size_t kBudget = 4;  // In tokens.
constexpr size_t kTokenSide = 8;

constexpr const char* kConfig = R"({
    "model_type": "qwen3_vl",
    "text_config": {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64,
                    "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
                    "head_dim": 128, "max_position_embeddings": 640},
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1,
                      "patch_size": 4, "num_position_embeddings": 4,
                      "deepstack_visual_indexes": []}})";

loading::Options options_in(const test::TemporaryFolder& folder) {
  folder.write("config.json", kConfig);
  return {.model = folder.path(), .dummy_weights = true};
}

class EncoderInputs : public ::testing::Test {
 protected:
  // Starts a sequence that is nothing but new encoder inputs, of these numbers of tokens.
  void start(Sequence& sequence, std::initializer_list<size_t> sizes) {
    std::vector<loading::PlacedEncoderInput> encoder_inputs;
    for (const size_t tokens : sizes) {
      encoder_inputs.push_back({sequence.tokens.size(), new_input(tokens)});
      sequence.tokens.resize(sequence.tokens.size() + tokens);
    }
    sequence.block_table = {0};
    feed_.add(sequence, encoder_inputs);
  }

  // How far each can go, once the encoder has done all that a plan in this order asks of it.
  std::vector<size_t> plan(std::initializer_list<const Sequence*> sequences) {
    std::vector<size_t> ends;
    for (int pass = 0; pass < 2; ++pass) {
      ends.clear();
      feed_.release_unneeded();
      for (const Sequence* each : sequences) {
        ends.push_back(feed_.ready_until(*each, each->tokens.size(), nullptr));
      }
      wait_for_encoder();
    }
    return ends;
  }

 private:
  std::shared_ptr<const media::EncoderInput> new_input(size_t tokens) {
    media::Image image({tokens * kTokenSide, kTokenSide});
    image.pixels[0] = ++made_;
    return std::make_shared<media::EncoderInput>(std::vector{image}, kTokenSide,
                                                 media::Normalization());
  }

  // It works in order, so it is done when it has done one more.
  void wait_for_encoder() {
    const auto encoder_input = new_input(1);
    const auto last = feed_.worker().request(encoder_input->digest, encoder_input, nullptr);
    while (!last->done) std::this_thread::yield();
  }

  test::TemporaryFolder folder_;
  loading::Options options_ = options_in(folder_);
  loading::ModelSource source_{options_};
  loading::Ranks ranks_{options_};
  loading::EncoderRunner encoder_{
      source_, options_,
      backends::PatchStep::capacity_for(source_.model.encoder->graph, 2 * kBudget), ranks_};
  EncoderCacheManager feed_{encoder_, sizeof(float) * kBudget* kWidth, [] {}};
  uint8_t made_ = 0;
};

using Ends = std::vector<size_t>;

TEST_F(EncoderInputs, ThoseBeyondTheBudgetWaitUntilEarlierOnesArePassed) {
  Sequence first;
  Sequence second;
  start(first, {3});
  start(second, {1, 2});
  EXPECT_EQ(plan({&first, &second}), (Ends{3, 1}));
  first.computed = 3;
  EXPECT_EQ(plan({&first, &second}), (Ends{3, 3}));
}

// Small encoder inputs that follow each other closely would never leave the whole budget free.
TEST_F(EncoderInputs, OneOverTheBudgetIsNotStarvedByLaterSequences) {
  Sequence early;
  Sequence late;
  start(early, {1, 2 * kBudget});
  start(late, {1});
  EXPECT_EQ(plan({&early, &late}), (Ends{1, 1}));
  early.computed = 1;
  EXPECT_EQ(plan({&early, &late}), (Ends{1 + 2 * kBudget, 1}));
}

// As when it is preempted and starts again in one plan. It cannot pass the encoder input that it
// holds before it has the earlier one.
TEST_F(EncoderInputs, ASequenceThatGoesBackDoesNotWaitForItsOwnLaterImage) {
  Sequence sequence;
  start(sequence, {2 * kBudget, kBudget});
  sequence.computed = 2 * kBudget;
  EXPECT_EQ(plan({&sequence}), Ends{3 * kBudget});
  sequence.computed = 0;
  EXPECT_EQ(plan({&sequence}), Ends{3 * kBudget});
}

}  // namespace
}  // namespace isoline::engine
