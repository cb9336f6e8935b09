#include "backends/cpu/backend.h"

#include <gmock/gmock.h>

#include "backends/reference/backend.h"
#include "support/agreement.h"
#include "support/feed.h"
#include "support/formats.h"
#include "support/tiny_decoder.h"
#include "support/unfused_ops.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

struct Model {
  const char* name;
  Shape shape;
  size_t tokens = 70;
};

class AgainstReference : public ::testing::TestWithParam<Model> {};

INSTANTIATE_TEST_SUITE_P(
    Models, AgainstReference,
    ::testing::ValuesIn(std::vector<Model>{
        {"OddSizes", {}},
        {"WholePanels", {.vocabulary = 128, .hidden = 64, .intermediate = 128, .head_size = 64}},
        {"WideHeads", {.heads = 2, .head_size = 130, .qk_norm = true}},
        {"ManyQueriesToAKey", {.heads = 50, .kv_heads = 1, .head_size = 2}},
        {"BiasesAndTiedHead", {.biases = true, .tied = true}},
        {"DeepMatmuls", {.intermediate = 2051, .layers = 1}, 9},
        {"WindowOfOne", {.window = 1}},
        {"WindowAcrossSegments", {.qk_norm = true, .window = 100}, 610},
    }),
    [](const auto& each) { return each.param.name; });

TEST_P(AgainstReference, AgreesForEveryStoredAndComputedType) {
  constexpr size_t kChunk = 301;
  ThreadPool pool(1);
  Shape shape = GetParam().shape;
  const std::vector<TokenId> tokens = random_tokens(GetParam().tokens, shape.vocabulary);
  for (const DType stored : kDTypes) {
    shape.stored = stored;
    const graph::Graph graph = TinyDecoder::build(shape);
    const Matrix expected = logits_of(*reference::make_backend(graph, pool), tokens, tokens.size());
    for (const DType dtype : kDTypes) {
      const Options options{dtype, {kChunk, kChunk, blocks_for(tokens.size())}, select_kernels()};
      const Matrix actual = logits_of(*make_backend(graph, options, pool), tokens, kChunk);
      EXPECT_LE(relative_error(actual, expected), tolerance_of(dtype))
          << name_of(stored) << " weights, --dtype " << name_of(dtype);
    }
  }
}

TEST(GeneralOps, AgreeWithTheReferenceFusedOrNot) {
  expect_agreement(graph_of_general_ops(/*with_experts=*/true), 20, 7);
}

// Inputs of 24 bits are as good as floats, and get the tolerance of plain weights.
void expect_agreement_at_any_precision(const graph::Graph& graph, size_t length) {
  ThreadPool pool(1);
  const std::vector<TokenId> tokens = random_tokens(length, graph.vocabulary_size());
  const Matrix expected = logits_of(*reference::make_backend(graph, pool), tokens, length);
  const auto options = [&](DType dtype, size_t bits) {
    return Options{dtype, {length, length, blocks_for(length)}, select_kernels(), {}, bits};
  };
  for (const DType dtype : kDTypes) {
    const Matrix actual = logits_of(*make_backend(graph, options(dtype, 24), pool), tokens, length);
    EXPECT_LE(relative_error(actual, expected), tolerance_of(dtype)) << name_of(dtype);
  }
  EXPECT_EQ(first_fault(graph, options(DType::kBf16, 8), tokens), std::nullopt);
  EXPECT_EQ(first_fault(graph, options(DType::kF32, 16), tokens), std::nullopt);
}

class QuantizedAgainstReference : public ::testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(Formats, QuantizedAgainstReference, ::testing::ValuesIn(kFormats),
                         [](const auto& each) { return each.param.name; });

TEST_P(QuantizedAgainstReference, AgreesOnOddSizesWithATiedHead) {
  const Shape shape{.intermediate = 261, .biases = true, .tied = true};
  expect_agreement_at_any_precision(with_formats(TinyDecoder::build(shape), {GetParam()}), 19);
}

// With more rows than one task takes.
TEST_P(QuantizedAgainstReference, AgreesOnWholePanels) {
  const Shape shape{
      .vocabulary = 64, .hidden = 64, .intermediate = 128, .layers = 1, .head_size = 16};
  expect_agreement_at_any_precision(with_formats(TinyDecoder::build(shape), {GetParam()}), 135);
}

TEST_P(QuantizedAgainstReference, AgreesOnDeepMatmuls) {
  const Shape shape{.intermediate = 2051, .layers = 1};
  expect_agreement_at_any_precision(with_formats(TinyDecoder::build(shape), {GetParam()}), 7);
}

TEST(CpuBackend, AgreesWithTheReferenceWhenFormatsMixInAGroup) {
  for (size_t first = 0; first < kFormats.size(); ++first) {
    SCOPED_TRACE(kFormats[first].name);
    expect_agreement_at_any_precision(with_formats(TinyDecoder::build({}), kFormats, first), 9);
  }
}

TEST_P(AgainstReference, AgreesWithAn8BitCache) {
  constexpr size_t kChunk = 301;
  const graph::Graph graph = with_cache_scales(TinyDecoder::build(GetParam().shape));
  const std::vector<TokenId> tokens = random_tokens(GetParam().tokens, graph.vocabulary_size());
  const Capacity capacity{kChunk, kChunk, blocks_for(tokens.size())};
  for (const DType cache : {DType::kE4m3, DType::kE5m2, DType::kInt8}) {
    for (const DType dtype : {DType::kF32, DType::kBf16}) {
      EXPECT_EQ(first_fault(graph, {dtype, capacity, select_kernels(), cache}, tokens),
                std::nullopt);
    }
  }
}

TEST(CpuBackend, ANanInTheCacheReachesEveryLaterLogit) {
  ThreadPool pool(2);
  const Shape shape{.poisoned = true};
  std::vector<TokenId> tokens = random_tokens(300, shape.vocabulary);
  tokens.front() = kPoison;
  for (const DType dtype : kDTypes) {
    for (const DType cache : {dtype, DType::kInt8}) {
      const Options options{dtype, {64, 64, blocks_for(tokens.size())}, select_kernels(), cache};
      const Matrix logits =
          logits_of(*make_backend(TinyDecoder::build(shape), options, pool), tokens, 64);
      EXPECT_THAT(bits_of(logits.values()), ::testing::Each(bits_of(kNan)))
          << name_of(dtype) << ", " << name_of(cache);
    }
  }
}

// Neither rounding to bytes nor saturating may turn it into a number.
TEST(CpuBackend, ANanPassesThroughQuantizedWeightsAndAFloat8Cache) {
  ThreadPool pool(1);
  const std::vector<TokenId> tokens{kPoison, 1, 2, 3};
  for (const Format& format : kFormats) {
    const graph::Graph graph = with_formats(TinyDecoder::build({.poisoned = true}), {format});
    for (const DType cache : kFloat8Types) {
      const Options options{DType::kBf16, {2, 2, 1}, select_kernels(), cache};
      const Matrix logits = logits_of(*make_backend(graph, options, pool), tokens, 2);
      EXPECT_THAT(bits_of(logits.values()), ::testing::Each(bits_of(kNan))) << format.name;
    }
  }
}

// A matmul reads E4M3's NaN as a number, so the cache has to remember it in another way.
TEST(CpuBackend, ANanInOneElementOfAKeyOrAValueIsNotLostInAFloat8Cache) {
  ThreadPool pool(1);
  for (const std::string name : {"0.k", "0.v"}) {
    const graph::Graph graph =
        with_matrices(TinyDecoder::build({}), [&](const graph::Weight& matrix) {
          Matrix values = matrix.read_rows(0, matrix.rows());
          if (matrix.name() == name) values.values().back() = kNan;
          return checkpoint::weight_of(matrix.name(), std::move(values));
        });
    for (const DType cache : kFloat8Types) {
      const Options options{DType::kBf16, {2, 2, 1}, select_kernels(), cache};
      const Matrix logits = logits_of(*make_backend(graph, options, pool), std::vector{1, 2, 3}, 2);
      EXPECT_THAT(bits_of(logits.values()), ::testing::Each(bits_of(kNan))) << name;
    }
  }
}

TEST(CpuBackend, KeepsQuantizedWeightsInTheirStoredWidthAndAFloat8CacheInBytes) {
  const Options options{DType::kF32, {1, 1, 0}, select_kernels(), DType::kE4m3};
  const Shape shape{.vocabulary = 64, .hidden = 128, .layers = 0, .tied = true};
  const auto row_bytes = [&](std::string_view name) {
    return footprint(with_formats(TinyDecoder::build(shape), {format_named(name)}), options)
               .weights /
           64;
  };
  EXPECT_EQ(row_bytes("Fp8"), 128 + sizeof(float));
  EXPECT_EQ(row_bytes("Int4In128WithZeros"), 64 + sizeof(F16) + 1);
  EXPECT_EQ(row_bytes("Nvfp4"), 64 + 8 + sizeof(float));
  const graph::Graph graph = TinyDecoder::build({.layers = 1, .kv_heads = 1, .head_size = 64});
  EXPECT_EQ(footprint(graph, options).per_block, 2 * kBlockTokens * 64);
}

TEST(CpuBackend, KeepsWeightsInTheirStoredWidthAndATiedHeadOnce) {
  const Options options{DType::kF32, {1, 1, 0}, select_kernels()};
  const Shape shape{.vocabulary = 128, .hidden = 64, .layers = 0, .tied = true};
  EXPECT_EQ(footprint(TinyDecoder::build(shape), options).weights, sizeof(Bf16) * 128 * 64);
}

}  // namespace
}  // namespace isoline::backends::cpu
