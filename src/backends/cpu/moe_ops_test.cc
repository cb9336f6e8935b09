#include <gmock/gmock.h>

#include "backends/cpu/routed_rows.h"
#include "support/agreement.h"
#include "support/formats.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;
using ::testing::Each;
using ::testing::ElementsAre;

// edit(values) sees the first layer's router.
graph::Graph with_router(const Shape& shape, const std::function<void(Matrix&)>& edit) {
  return with_matrices(TinyDecoder::build(shape), [&](const graph::Weight& matrix) {
    if (matrix.name() != "0.router") return matrix;
    Matrix values = matrix.read_rows(0, matrix.rows());
    edit(values);
    return checkpoint::weight_of(matrix.name(), std::move(values));
  });
}

// The CPU backend and the reference.
std::array<std::unique_ptr<Backend>, 2> both(const graph::Graph& graph, ThreadPool& pool) {
  return {make_backend(graph, {DType::kF32, {40, 40, 4}, select_kernels()}, pool),
          reference::make_backend(graph, pool)};
}

TEST(Experts, AgreeWithTheReference) {
  const std::map<std::string, MoEShape> shapes{
      {"odd sizes", {5}},
      {"one chosen, at its plain share", {.experts = 3, .top_k = 1, .renormalize = false}},
      {"all chosen", {3, 3}},
      {"more experts than a panel", {70, 4, 3}},
      {"whole panels", {3, 2, 128}},
      {"a shared expert", {.experts = 4, .width = 67, .shared = true}}};
  for (const auto& [name, moe] : shapes) {
    SCOPED_TRACE(name);
    expect_agreement(TinyDecoder::build({.moe = moe}), 12, 7);
  }
}

TEST(Experts, AgreeWhenOneHasMoreRowsThanABatch) {
  constexpr size_t kRows = 2 * RoutedRows::kMaxBatchRows + 9;  // Even in each of two ranges.
  const graph::Graph graph =
      with_formats(TinyDecoder::build({.hidden = 9, .layers = 1, .heads = 2, .moe = {2, 2, 5}}),
                   {format_named("Plain"), format_named("Int4In32")});
  const graph::Adapter adapter = random_adapter(graph, {.rank = 3, .expert_stride = 3});
  expect_agreement(graph, kRows, kRows, &adapter);
}

// Each format comes to be a gate, an up and a down, beside the same format and beside another.
TEST(Experts, AgreeWhenFormatsMix) {
  for (const size_t experts : {kFormats.size(), kFormats.size() + 1}) {
    for (const auto& [hidden, width] : {std::pair<size_t, size_t>{37, 29}, {64, 32}}) {
      SCOPED_TRACE(fmt::format("{} experts of {}", experts, width));
      const Shape shape{.hidden = hidden, .layers = 1, .moe = {experts, experts - 2, width}};
      expect_agreement(with_formats(TinyDecoder::build(shape), kFormats), 6, 5);
    }
  }
}

TEST(Experts, AgreeUnderEveryKindOfAdapter) {
  const graph::Graph plain =
      TinyDecoder::build({.layers = 1, .norm_offset = 1, .moe = {.experts = 5, .shared = true}});
  const std::vector<AdapterShape> shapes{{.rank = 2},
                                         {.rank = 67, .gains = true, .expert_stride = 2},
                                         {.biases = true, .expert_stride = 3},
                                         {.rank = 3, .weights = true, .expert_stride = 4}};
  for (const graph::Graph& graph : {plain, with_formats(plain, kFormats)}) {
    for (const AdapterShape& shape : shapes) {
      SCOPED_TRACE(shape.expert_stride);
      const graph::Adapter adapter = random_adapter(graph, shape);
      expect_agreement(graph, 7, 6, &adapter);
    }
  }
}

TEST(Experts, AgreeWithSeveralAdaptersInOneStep) {
  const graph::Graph graph = TinyDecoder::build({.moe = {3}});
  const std::vector<TokenId> tokens = random_tokens(9, graph.vocabulary_size());
  const std::array<BlockId, 4> blocks{0, 1, 2, 3};
  ThreadPool pool(3);
  std::vector<Matrix> logits;
  for (const auto& backend : both(graph, pool)) {
    const auto all = backend->load(random_adapter(graph, {.rank = 5}));
    const auto some = backend->load(random_adapter(graph, {.rank = 40, .expert_stride = 4}));
    const std::array<const LoadedAdapter*, 4> adapters{all.get(), nullptr, some.get(), all.get()};
    Step step;
    for (size_t i = 0; i < 4; ++i) step.add(tokens, 0, {&blocks[i], 1}, 2 + i, adapters[i]);
    const MatrixView rows = backend->run(step, {});
    logits.emplace_back();
    for (size_t row = 0; row < rows.rows; ++row) logits.back().append(rows.row(row));
  }
  EXPECT_LE(relative_error(logits[0], logits[1]), tolerance_of(DType::kF32));
}

TEST(TopKRouter, OfEqualLogitsTheFirstWin) {
  const graph::Graph graph =
      with_router({.layers = 1, .moe = {.experts = 8, .renormalize = false}},
                  [](Matrix& router) { std::ranges::fill(router.values(), 0); });
  ThreadPool pool(1);
  for (const auto& backend : both(graph, pool)) {
    Step step;
    const std::array<BlockId, 1> blocks{0};
    step.add(std::array{1}, 0, blocks, 1);
    Matrix routes;
    backend->run(step, [&](const Trace& trace) {
      if (trace.group.nodes[0]->name == "0.route") routes = trace.read(trace.group.outputs[0]);
    });
    EXPECT_THAT(bits_of(routes.values()),
                ElementsAre(0, bits_of(1), bits_of(0.125F), bits_of(0.125F)));
  }
}

// No comparison with it holds, so its expert is the easiest to leave out.
TEST(TopKRouter, ANanInAnyLogitOfTheRouterReachesTheLogits) {
  ThreadPool pool(1);
  for (const bool renormalize : {false, true}) {
    for (size_t expert = 0; expert < 5; ++expert) {
      const Shape shape{.layers = 1, .moe = {.experts = 5, .renormalize = renormalize}};
      const auto spoil = [&](Matrix& router) { router.row(expert)[0] = kNan; };
      for (const auto& backend : both(with_router(shape, spoil), pool)) {
        EXPECT_THAT(bits_of(logits_of(*backend, std::array{1, 2}, 2).values()), Each(bits_of(kNan)))
            << backend->describe() << ", expert " << expert;
      }
    }
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
