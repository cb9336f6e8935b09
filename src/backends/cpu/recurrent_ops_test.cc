#include <gmock/gmock.h>

#include "backends/interface/state_layout.h"
#include "support/agreement.h"
#include "support/formats.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

TEST(Hybrids, AgreeWithTheReference) {
  const std::map<std::string, Shape> shapes{
      {"odd sizes", {.delta = {0b01}}},
      {"last layer recurrent", {.biases = true, .delta = {0b10}}},
      {"no attention", {.delta = {.layers = 0b11, .interleaved = true}}},
      {"values in two pieces", {.layers = 1, .delta = {0b1, 1, 2, 5, 261}}},
      {"whole vectors", {.layers = 1, .delta = {0b1, 1, 1, 64, 64}}},
      {"one tap", {.layers = 1, .delta = {.layers = 0b1, .taps = 1}}},
      {"most taps", {.layers = 1, .delta = {.layers = 0b1, .taps = kMaxTaps}}},
      {"partial rotary without a norm", {.layers = 1, .turned = 6}},
      {"all at once",
       {.qk_norm = true,
        .gated_attention = true,
        .turned = 4,
        .norm_offset = -0.25F,  // The weights are about 1 already.
        .moe = {.experts = 3, .shared = true},
        .delta = {0b01}}}};
  for (const auto& [name, shape] : shapes) {
    SCOPED_TRACE(name);
    // A chunk longer than one call of the kernels, and then one shorter than the taps.
    expect_agreement(TinyDecoder::build(shape), kMaxRecurrenceTokens + 6, kMaxRecurrenceTokens + 4);
  }
}

TEST(Hybrids, AgreeWhenQuantizedAndAdapted) {
  const graph::Graph graph =
      with_formats(TinyDecoder::build({.gated_attention = true, .delta = {0b10}}), kFormats);
  const graph::Adapter adapter = random_adapter(graph, {.rank = 3});
  expect_agreement(graph, 9, 4, &adapter);
}

// Else the other tests would say little of the state.
TEST(Hybrids, TheStateAloneCarriesATokenFarBeyondTheTaps) {
  const graph::Graph graph = TinyDecoder::build({.layers = 1, .delta = {0b1}});
  std::vector<TokenId> tokens = random_tokens(20, graph.vocabulary_size());
  const Options options = sized_for(graph, {DType::kF32, {}, select_kernels()}, tokens.size(), 1);
  ThreadPool pool(1);
  const auto backend = make_backend(graph, options, pool);
  std::array<Matrix, 2> last;
  for (Matrix& logits : last) {
    --tokens.front();
    logits.append(logits_of(*backend, tokens, 1, options.capacity.state_blocks).row(19));
  }
  EXPECT_GT(relative_error(last[0], last[1]), 100 * tolerance_of(DType::kF32));
}

TEST(Hybrids, TheReferenceGoesOnFromACopyOfASnapshot) {
  const graph::Graph graph = TinyDecoder::build({.delta = {0b01}});
  const std::vector<TokenId> tokens = random_tokens(9, graph.vocabulary_size());
  ThreadPool pool(1);
  const auto backend = reference::make_backend(graph, pool);
  const Matrix expected = logits_of(*backend, tokens, tokens.size(), 1);

  const std::array<BlockId, 3> blocks{0, 1, 2};
  const std::array snapshots{Snapshot{5, {3}}};
  std::array<Step, 2> steps;
  steps[0].add(tokens, 0, blocks, 0).state = {&blocks[1], 1};
  steps[0].chunks[0].snapshots = snapshots;
  steps[1].copies = {{3, 2}};
  steps[1].add(std::span(tokens).subspan(5), 5, blocks, 1).state = {&blocks[2], 1};
  backend->run(steps[0], {});
  EXPECT_EQ(bits_of(backend->run(steps[1], {}).row(0)), bits_of(expected.row(8)));
}

TEST(StateLayout, FillsBlocksWithWholePiecesAndEnlargesThemOnlyForOne) {
  using ::testing::ElementsAre;
  using ::testing::FieldsAre;
  const std::vector<graph::RecurrentState> states{{1, 3, 40}, {2, 2, 260}};
  const StateLayout layout(states, 3000);
  EXPECT_THAT(layout.pieces(0, 0), ElementsAre(FieldsAre(0, 0, 768, 0, 64)));
  EXPECT_THAT(layout.pieces(1, 0),
              ElementsAre(FieldsAre(0, 768, 2048, 0, 256), FieldsAre(1, 0, 256, 256, 32)));
  EXPECT_THAT(layout.pieces(1, 1),
              ElementsAre(FieldsAre(1, 256, 2048, 0, 256), FieldsAre(1, 2304, 256, 256, 32)));
  EXPECT_EQ(layout.blocks(), 2);
  EXPECT_EQ(layout.block_bytes(), 3000);
  EXPECT_EQ(StateLayout(states, 1000).block_bytes(), 2048);
}

}  // namespace
}  // namespace isoline::backends::cpu
