#include "backends/cpu/backend.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "backends/reference/backend.h"
#include "support/feed.h"
#include "support/formats.h"
#include "support/property.h"
#include "support/tiny_decoder.h"
#include "verify/drift.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

// The largest difference, as a share of the spread of `expected`. NaN if any difference is.
double relative_error(const Matrix& actual, const Matrix& expected) {
  double worst = 0;
  for (size_t i = 0; i < expected.values().size(); ++i) {
    const double difference = std::abs(actual.values()[i] - expected.values()[i]);
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
  }
  const auto [low, high] = std::ranges::minmax(expected.values());
  return worst / (high - low);
}

// A few roundings of the format in which activations and the cache are kept. In float32 the order
// of the sums matters more than that.
double tolerance_of(DType dtype) {
  if (dtype == DType::kF32) return 1e-5;
  return 4 * (dtype == DType::kF16 ? 0x1p-11 : 0x1p-8);
}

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
        {"DeepProducts", {.intermediate = 2051, .layers = 1}, 9},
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

// Coarse rounding moves the logits so far that it would hide a fault. So each op is held instead to
// a reference that rounds the same inputs in the same way.
std::optional<std::string> first_fault(const graph::Graph& graph, const Options& options,
                                       const std::vector<TokenId>& tokens) {
  ThreadPool pool(1);
  const auto backend = make_backend(graph, options, pool);
  EXPECT_EQ(backend->rounding().cache, options.cache.value_or(options.dtype));
  if (options.activation_bits) {
    EXPECT_EQ(8 * backend->rounding().digits, options.activation_bits);
  }
  return verify::trace_drift(*backend, options.capacity, tokens, pool).fault;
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

TEST_P(QuantizedAgainstReference, AgreesOnDeepProducts) {
  const Shape shape{.intermediate = 2051, .layers = 1};
  expect_agreement_at_any_precision(with_formats(TinyDecoder::build(shape), {GetParam()}), 7);
}

TEST(CpuBackend, AgreesWithTheReferenceWhenFormatsMixInAGroup) {
  for (size_t first = 0; first < kFormats.size(); ++first) {
    SCOPED_TRACE(kFormats[first].name);
    expect_agreement_at_any_precision(with_formats(TinyDecoder::build({}), kFormats, first), 9);
  }
}

TEST_P(AgainstReference, AgreesWithAFloat8Cache) {
  constexpr size_t kChunk = 301;
  const graph::Graph graph = with_cache_scales(TinyDecoder::build(GetParam().shape));
  const std::vector<TokenId> tokens = random_tokens(GetParam().tokens, graph.vocabulary_size());
  const Capacity capacity{kChunk, kChunk, blocks_for(tokens.size())};
  for (const DType cache : kFloat8Types) {
    for (const DType dtype : {DType::kF32, DType::kBf16}) {
      EXPECT_EQ(first_fault(graph, {dtype, capacity, select_kernels(), cache}, tokens),
                std::nullopt);
    }
  }
}

constexpr size_t kMaxStepTokens = 700;
const std::vector<std::optional<DType>> kCaches{{}, {}, DType::kE4m3, DType::kE5m2};

// A sequence on its way through a backend, and the logits that it gets when it runs alone.
struct Runner {
  std::vector<TokenId> tokens;
  Matrix expected;
  std::vector<BlockId> blocks;
  size_t computed = 0;
};

Shape pick_shape() {
  const size_t kv_heads = pick(1, 2);
  return {.vocabulary = pick(2, 70),
          .hidden = pick(2, 70),
          .intermediate = pick(2, 70),
          .layers = pick(1, 2),
          .heads = kv_heads * pick(1, 3),
          .kv_heads = kv_heads,
          .head_size = pick_from<size_t>({2, 6, 16, 64, 66}),
          .biases = one_in(2),
          .qk_norm = one_in(2),
          .window = one_in(3) ? std::optional(pick(1, 400)) : std::nullopt,
          .stored = kDTypes[pick(0, 2)],
          .poisoned = true};
}

// Runs one step of some of the runners, each with a chunk of any length. Those that have expected
// logits must get them exactly.
void step_and_compare(Backend& backend, std::vector<Runner>& runners, Numbers& numbers) {
  constexpr std::array<size_t, 6> kLongest{1, 1, 1, 5, 70, 300};
  Step step;
  std::vector<std::pair<const Runner*, size_t>> outputs;
  const size_t start = numbers.below(runners.size());
  for (size_t i = 0; i < runners.size(); ++i) {
    Runner& runner = runners[(start + i) % runners.size()];
    const size_t length =
        std::min({1 + numbers.below(kLongest[numbers.below(kLongest.size())]),
                  runner.tokens.size() - runner.computed, kMaxStepTokens - step.tokens.size()});
    if (length == 0 || (i > 0 && numbers.below(3) == 0)) continue;
    const size_t wanted = numbers.below(4) == 0 ? numbers.below(length) : length;
    step.add(std::span(runner.tokens).subspan(runner.computed, length), runner.computed,
             runner.blocks, wanted);
    runner.computed += length;
    for (size_t back = wanted; back > 0; --back) {
      outputs.emplace_back(&runner, runner.computed - back);
    }
  }
  if (step.tokens.empty()) return;

  const MatrixView logits = backend.run(step, {});
  RC_ASSERT(logits.rows == outputs.size());
  for (size_t row = 0; row < logits.rows; ++row) {
    const auto [runner, position] = outputs[row];
    if (runner->expected.rows() == 0) continue;
    RC_ASSERT(bits_of(logits.row(row)) == bits_of(runner->expected.row(position)));
  }
}

// On one side, each sequence alone in one step, on one thread, in a clean cache. On the other, any
// chunks, neighbours, blocks, thread count and instruction set, with NaN wherever it can be left.
void check_same_bits(const graph::Graph& graph, Options options,
                     const std::vector<size_t>& lengths) {
  ThreadPool pool(pick(1, 9));
  Numbers numbers(pick(0, 1000));

  ThreadPool one_thread(1);
  Capacity& capacity = options.capacity = {kMaxStepTokens, kMaxStepTokens, 0};
  std::vector<Runner> runners{{.tokens = std::vector<TokenId>(100, kPoison)}};
  for (const size_t length : lengths) {
    const auto tokens = random_tokens(length, graph.vocabulary_size(), runners.size());
    const Options alone{options.dtype,
                        {length, length, blocks_for(length)},
                        select_kernels(),
                        options.cache,
                        options.activation_bits};
    Matrix expected = logits_of(*make_backend(graph, alone, one_thread), tokens, length);
    RC_ASSERT(options.kernels.all_finite(expected.values().data(), expected.values().size()));
    runners.push_back({tokens, std::move(expected)});
  }

  for (const Runner& runner : runners) capacity.blocks += blocks_for(runner.tokens.size());
  std::vector<BlockId> free(capacity.blocks);
  std::iota(free.begin(), free.end(), 0);
  for (Runner& runner : runners) {
    while (runner.blocks.size() < blocks_for(runner.tokens.size())) {
      std::swap(free[numbers.below(free.size())], free.back());
      runner.blocks.push_back(free.back());
      free.pop_back();
    }
  }

  const auto backend = make_backend(graph, options, pool);
  logits_of(*backend, std::vector<TokenId>(capacity.blocks * kBlockTokens, kPoison),
            kMaxStepTokens);
  const auto unfinished = [](const Runner& each) { return each.computed < each.tokens.size(); };
  while (std::ranges::any_of(runners, unfinished)) step_and_compare(*backend, runners, numbers);
}

std::vector<size_t> pick_lengths() {
  std::vector<size_t> lengths{one_in(3) ? pick(1, 600) : pick(601, kMaxStepTokens)};
  for (size_t more = pick(0, 2); more > 0; --more) lengths.push_back(pick(1, 300));
  return lengths;
}

TEST(CpuBackend, LogitsDependOnTheTokensAlone) {
  check_property(40, [] {
    const Kernels& kernels = *pick_from(supported_kernels());
    // The portable set is too slow for more than the least of models.
    const Shape least{.hidden = 5, .intermediate = 7, .heads = 1, .kv_heads = 1, .poisoned = true};
    const Shape shape = &kernels == supported_kernels().front() ? least : pick_shape();
    const DType dtype = kDTypes[pick(0, 2)];
    check_same_bits(TinyDecoder::build(shape), {dtype, {}, kernels}, pick_lengths());
  });
}

TEST(CpuBackend, QuantizedLogitsDependOnTheTokensAlone) {
  check_property(50, [] {
    const Kernels& kernels = one_in(2) ? *pick_from(supported_kernels()) : select_kernels();
    const bool slow = &kernels == supported_kernels().front();
    const Shape shape = slow ? Shape{.layers = 1, .heads = 2, .poisoned = true} : pick_shape();
    const std::vector formats{pick_from(kFormats), pick_from(kFormats), pick_from(kFormats)};
    const Options options{kDTypes[pick(0, 2)], {}, kernels, pick_from(kCaches), 8 * pick(1, 3)};
    check_same_bits(with_cache_scales(with_formats(TinyDecoder::build(shape), formats)), options,
                    slow ? std::vector{pick(1, 64)} : pick_lengths());
  });
}

// One token with one key-value head is too little work to share, unless its keys are divided.
TEST(CpuBackend, DecodingOnAnyNumberOfThreadsEqualsPrefill) {
  const Shape shape{.kv_heads = 1, .window = 300};
  const graph::Graph graph = with_cache_scales(TinyDecoder::build(shape));
  const std::vector<TokenId> tokens = random_tokens(620, shape.vocabulary);
  const auto run = [&](DType dtype, std::optional<DType> cache, size_t threads, size_t chunk) {
    ThreadPool pool(threads);
    const Options options{
        dtype, {chunk, chunk, blocks_for(tokens.size())}, select_kernels(), cache};
    return bits_of(logits_of(*make_backend(graph, options, pool), tokens, chunk).values());
  };
  for (size_t threads = 1; threads <= 9; ++threads) {
    const DType dtype = kDTypes[threads % kDTypes.size()];
    const std::optional<DType> cache = kCaches[threads % kCaches.size()];
    EXPECT_EQ(run(dtype, cache, threads, 1), run(dtype, cache, 1, tokens.size()))
        << threads << " threads";
  }
}

TEST(CpuBackend, ANanInTheCacheReachesEveryLaterLogit) {
  ThreadPool pool(2);
  const Shape shape{.poisoned = true};
  std::vector<TokenId> tokens = random_tokens(300, shape.vocabulary);
  tokens.front() = kPoison;
  for (const DType dtype : kDTypes) {
    const Options options{dtype, {64, 64, blocks_for(tokens.size())}, select_kernels()};
    const Matrix logits =
        logits_of(*make_backend(TinyDecoder::build(shape), options, pool), tokens, 64);
    EXPECT_THAT(bits_of(logits.values()), ::testing::Each(bits_of(kNan))) << name_of(dtype);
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

// A product reads E4M3's NaN as a number, so the cache has to remember it in another way.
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
