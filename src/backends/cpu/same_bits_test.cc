#include <gmock/gmock.h>

#include <algorithm>

#include "backends/cpu/backend.h"
#include "graph/quantize.h"
#include "support/cpu_capacity.h"
#include "support/feed.h"
#include "support/formats.h"
#include "support/property.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

constexpr size_t kMaxStepTokens = 700;
const std::vector<std::optional<DType>> kCaches{{}, {}, DType::kE4m3, DType::kE5m2};

// A sequence on its way through a backend, and the logits that it gets when it runs alone.
struct Runner {
  std::vector<TokenId> tokens;
  Matrix expected;
  std::shared_ptr<const LoadedAdapter> adapter;
  std::vector<BlockId> blocks;
  std::vector<BlockId> state;
  std::vector<Snapshot> snapshots;  // Of length 0 until they are taken.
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

Shape pick_hybrid_shape() {
  Shape shape = pick_shape();
  shape.gated_attention = one_in(2);
  shape.turned = 2 * pick(1, shape.head_size / 2);
  shape.norm_offset = one_in(2) ? 1 : 0;
  const size_t experts = one_in(4) ? 0 : pick(2, 7);
  shape.moe = {experts, pick(1, std::max<size_t>(experts, 1)), pick(2, 70), one_in(2), one_in(2)};
  const size_t key_heads = pick(1, 2);
  shape.delta = {static_cast<unsigned>(pick(0, 3)),
                 key_heads,
                 key_heads * pick(1, 2),
                 pick(1, 9),
                 one_in(6) ? 260 : pick(1, 40),
                 pick(1, 5),
                 one_in(2)};
  return shape;
}

// Asks for snapshots anywhere in a runner's chunk, unless it has taken them already.
void take_snapshots(Runner& runner, Chunk& chunk, Numbers& numbers) {
  std::vector<Snapshot>& snapshots = runner.snapshots;
  if (snapshots.empty() || snapshots[0].length > 0 || numbers.below(2) == 0) return;
  for (Snapshot& snapshot : snapshots) {
    snapshot.length = chunk.first_position + 1 + numbers.below(chunk.length);
  }
  std::ranges::sort(snapshots, {}, &Snapshot::length);
  chunk.snapshots = snapshots;
}

// Takes a runner back to one of its snapshots, if it has any.
bool restore(Runner& runner, Step& step) {
  if (runner.snapshots.empty() || runner.snapshots[0].length == 0) return false;
  const auto& [length, blocks] = runner.snapshots.back();
  for (size_t i = 0; i < blocks.size(); ++i) step.copies.push_back({blocks[i], runner.state[i]});
  runner.computed = length;
  runner.snapshots.pop_back();
  return true;
}

// Runs one step of some of the runners, each with a chunk of any length. Those that have expected
// logits must get them exactly.
void step_and_compare(Backend& backend, Step& step, std::vector<Runner>& runners,
                      Numbers& numbers) {
  constexpr std::array<size_t, 6> kLongest{1, 1, 1, 5, 70, 300};
  std::vector<std::pair<const Runner*, size_t>> outputs;
  const size_t start = numbers.below(runners.size());
  for (size_t i = 0; i < runners.size(); ++i) {
    Runner& runner = runners[(start + i) % runners.size()];
    const size_t length =
        std::min({1 + numbers.below(kLongest[numbers.below(kLongest.size())]),
                  runner.tokens.size() - runner.computed, kMaxStepTokens - step.tokens.size()});
    if (length == 0 || (i > 0 && numbers.below(3) == 0)) continue;
    const size_t wanted = numbers.below(4) == 0 ? numbers.below(length) : length;
    Chunk& chunk = step.add(std::span(runner.tokens).subspan(runner.computed, length),
                            runner.computed, runner.blocks, wanted, runner.adapter.get());
    chunk.state = runner.state;
    take_snapshots(runner, chunk, numbers);
    runner.computed += length;
    for (size_t back = wanted; back > 0; --back) {
      outputs.emplace_back(&runner, runner.computed - back);
    }
  }
  if (step.tokens.empty()) return;

  const MatrixView logits = backend.run(step, {});
  step.clear();
  RC_ASSERT(logits.rows == outputs.size());
  for (size_t row = 0; row < logits.rows; ++row) {
    const auto [runner, position] = outputs[row];
    if (runner->expected.rows() == 0) continue;
    RC_ASSERT(bits_of(logits.row(row)) == bits_of(runner->expected.row(position)));
  }
}

// Gives the runners all the blocks of the cache, in any order.
void deal_blocks(std::vector<Runner>& runners, const Capacity& capacity, Numbers& numbers) {
  std::vector<BlockId> free(capacity.blocks);
  std::iota(free.begin(), free.end(), 0);
  const auto deal = [&](std::vector<BlockId>& blocks, size_t count) {
    for (; blocks.size() < count; free.pop_back()) {
      std::swap(free[numbers.below(free.size())], free.back());
      blocks.push_back(free.back());
    }
  };
  for (Runner& runner : runners) {
    deal(runner.blocks, blocks_for(runner.tokens.size()));
    deal(runner.state, capacity.state_blocks);
    for (Snapshot& snapshot : runner.snapshots) deal(snapshot.blocks, capacity.state_blocks);
  }
}

// On one side, each sequence alone in one step, on one thread, in a clean cache. On the other, any
// chunks, neighbours, blocks, thread count and instruction set, with NaN wherever it can be left.
// The first sequences have the adapters. Returns how many snapshots were restored.
size_t check_same_bits(const graph::Graph& graph, Options options,
                       const std::vector<size_t>& lengths,
                       const std::vector<graph::Adapter>& adapters = {}, size_t most_threads = 9) {
  constexpr size_t kSnapshots = 2;
  constexpr size_t kPoisoned = 100;
  ThreadPool pool(pick(1, most_threads));
  Numbers numbers(pick(0, 1000));

  Capacity& capacity = options.capacity = sized_for(graph, options, 0, kMaxStepTokens).capacity;
  const size_t state_blocks = capacity.state_blocks;
  size_t token_blocks = blocks_for(kPoisoned);
  for (const size_t length : lengths) token_blocks += blocks_for(length);
  capacity.blocks = token_blocks + (lengths.size() * (1 + kSnapshots) + 1) * state_blocks;
  const auto backend = make_backend(graph, options, pool);

  ThreadPool one_thread(1);
  const Options best{options.dtype, {}, select_kernels(), options.cache, options.activation_bits};
  std::vector<Runner> runners{{.tokens = std::vector<TokenId>(kPoisoned, kPoison)}};
  for (size_t i = 0; i < lengths.size(); ++i) {
    const auto load = [&](const Backend& into) {
      return i < adapters.size() ? into.load(adapters[i]) : nullptr;
    };
    const auto tokens = random_tokens(lengths[i], graph.vocabulary_size(), runners.size());
    const auto alone =
        make_backend(graph, sized_for(graph, best, lengths[i], lengths[i]), one_thread);
    Matrix expected = logits_of(*alone, tokens, lengths[i], state_blocks, load(*alone).get());
    RC_ASSERT(options.kernels.all_finite(expected.values().data(), expected.values().size()));
    runners.push_back({tokens, std::move(expected), load(*backend)});
    if (state_blocks > 0) runners.back().snapshots.resize(kSnapshots);
  }
  deal_blocks(runners, capacity, numbers);

  logits_of(*backend, std::vector<TokenId>(token_blocks * kBlockTokens, kPoison), kMaxStepTokens,
            state_blocks);
  Step step;
  for (size_t block = token_blocks + state_blocks; block < capacity.blocks; ++block) {
    step.copies.push_back(
        {static_cast<BlockId>(block - state_blocks), static_cast<BlockId>(block)});
  }
  size_t restored = 0;
  const auto unfinished = [](const Runner& each) { return each.computed < each.tokens.size(); };
  while (std::ranges::any_of(runners, unfinished)) {
    step_and_compare(*backend, step, runners, numbers);
    for (Runner& runner : runners) {
      if (numbers.below(4) == 0 && restore(runner, step)) ++restored;
    }
  }
  return restored;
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

TEST(CpuBackend, LogitsOfMoEAndHybridsDependOnTheTokensAndTheAdapterAlone) {
  size_t restored = 0;
  check_property(50, [&] {
    const Kernels& kernels = one_in(2) ? *pick_from(supported_kernels()) : select_kernels();
    const bool slow = &kernels == supported_kernels().front();
    const Shape least{.vocabulary = 9,
                      .hidden = 5,
                      .heads = 1,
                      .kv_heads = 1,
                      .poisoned = true,
                      .moe = {3},
                      .delta = {0b01, 1, 1}};
    graph::Graph graph = TinyDecoder::build(slow ? least : pick_hybrid_shape());
    if (one_in(2)) graph = with_formats(graph, kFormats, pick(0, kFormats.size()));
    std::vector<graph::Adapter> adapters(pick(0, 2));
    for (graph::Adapter& adapter : adapters) {
      adapter = random_adapter(graph, {.rank = pick(2, 9),
                                       .gains = one_in(2),
                                       .biases = one_in(2),
                                       .expert_stride = pick(1, 4)});
    }
    const size_t longest = slow ? 20 : 200;
    const std::vector lengths{pick(1, longest), pick(1, longest), pick(1, longest)};
    const Options options{kDTypes[pick(0, 2)], {}, kernels, pick_from(kCaches), 8 * pick(1, 3)};
    restored += check_same_bits(with_cache_scales(graph), options, lengths, adapters);
  });
  EXPECT_GT(restored, 50);
}

TEST(CpuBackend, LogitsOverAnInt8CacheDependOnTheTokensAlone) {
  check_property(30, [] {
    const Kernels& kernels = *pick_from(supported_kernels());
    const bool slow = &kernels == supported_kernels().front();
    const Shape least{.hidden = 5, .intermediate = 7, .heads = 1, .kv_heads = 1, .poisoned = true};
    const Shape shape = slow ? least : (one_in(4) ? pick_hybrid_shape() : pick_shape());
    check_same_bits(TinyDecoder::build(shape), {kDTypes[pick(0, 2)], {}, kernels, DType::kInt8},
                    slow ? std::vector{pick(1, 300)} : pick_lengths());
  });
}

// A step of a token or two reads several panels side by side, if each thread has enough of them.
TEST(CpuBackend, WideMatricesGiveAFewTokensTheBitsOfMany) {
  check_property(40, [] {
    Shape shape{.vocabulary = pick(200, 600),
                .hidden = pick(200, 600),
                .intermediate = pick(200, 600),
                .layers = 1,
                .biases = one_in(2),
                .stored = kDTypes[pick(0, 2)],
                .poisoned = true};
    if (one_in(2)) shape.moe = {3, 2, pick(130, 330), one_in(2), one_in(2)};
    graph::Graph graph = TinyDecoder::build(shape);
    if (!one_in(4)) graph = with_formats(graph, kFormats, pick(0, kFormats.size()));
    std::vector<graph::Adapter> adapters(pick(0, 1));
    for (graph::Adapter& adapter : adapters) {
      adapter = random_adapter(graph, {.rank = 3, .gains = one_in(2), .biases = one_in(2)});
    }
    const Options options{kDTypes[pick(0, 2)], {}, select_kernels(), {}, one_in(3) ? 16U : 8U};
    check_same_bits(graph, options, {pick(7, 9), pick(7, 9)}, adapters, 2);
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
    EXPECT_EQ(run(dtype, DType::kInt8, threads, 1), run(dtype, DType::kInt8, 1, tokens.size()))
        << threads << " threads";
  }
}

// So many threads cut a matmul's rows finer, and share the columns of a row to quantize it.
TEST(CpuBackend, ManyThreadsEqualOne) {
  const graph::Graph plain = TinyDecoder::build({.intermediate = 4201, .layers = 1});
  const std::vector<TokenId> tokens = random_tokens(105, plain.vocabulary_size());
  const std::vector<graph::Graph> graphs{
      plain, with_formats(plain, {format_named("Int4In24Reordered")}),
      with_formats(plain, {format_named("Q6K")}),
      graph::quantize(plain, {{Code::kUint8, checkpoint::Granularity::kRotated}})};
  for (size_t i = 0; i < graphs.size(); ++i) {
    const auto run = [&](size_t threads) {
      ThreadPool pool(threads);
      const Options options{kDTypes[i % kDTypes.size()], {100, 100, 2}, select_kernels()};
      return bits_of(logits_of(*make_backend(graphs[i], options, pool), tokens, 100).values());
    };
    EXPECT_TRUE(run(70) == run(1)) << i;
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
