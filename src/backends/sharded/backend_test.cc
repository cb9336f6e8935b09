#include "backends/sharded/backend.h"

#include <gmock/gmock.h>

#include "backends/interface/fixed_batch.h"
#include "backends/sharded/messages.h"
#include "graph/select_early.h"
#include "graph/shard.h"
#include "support/cpu_capacity.h"
#include "support/errors.h"
#include "support/feed.h"
#include "support/formats.h"
#include "support/property.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"
#include "support/tiny_tower.h"
#include "verify/drift.h"
#include "verify/self_check.h"

namespace isoline::backends::sharded {
namespace {

using namespace isoline::test;
using testing::HasSubstr;

// A sharded backend, with all that it needs.
struct Rig {
  // May change what one rank runs.
  using Tamper = std::function<graph::Graph(graph::Graph, size_t rank)>;

  Rig(const graph::Graph& graph, const graph::Layout& layout, const cpu::Options& options,
      bool overlaps = false, const Tamper& tamper = {})
      : group(collective::make_local_group(layout.ranks())) {
    // Each rank has the next of the faster instruction sets.
    const auto make = [=](const graph::Graph& shard, ThreadPool& pool, collective::Link& link) {
      const auto sets = cpu::supported_kernels();
      const size_t back = link.rank() % std::max<size_t>(sets.size() - 1, 1);
      return cpu::make_backend(tamper ? tamper(shard, link.rank()) : shard,
                               {options.dtype, options.capacity, *sets[sets.size() - 1 - back],
                                options.cache, options.activation_bits, &link},
                               pool);
    };
    std::vector<Place> places(layout.ranks());
    places.back().threads = 2;
    backend = make_backend(graph, {*group, layout, places, make, overlaps});
  }

  std::unique_ptr<collective::Group> group;
  std::unique_ptr<Backend> backend;
};

cpu::Options options_for(const graph::Graph& graph, size_t length) {
  return sized_for(graph, {DType::kBf16, {}, cpu::select_kernels()}, length, length);
}

Shape pick_shape() {
  const size_t kv_heads = pick(1, 4);
  const size_t key_heads = pick(1, 3);
  const size_t experts = one_in(2) ? 0 : pick(2, 5);
  const size_t layers = pick(1, 3);
  return {.vocabulary = pick(2, 150),
          .hidden = pick(2, 80),
          .intermediate = pick(2, 140),
          .layers = layers,
          .heads = kv_heads * pick(1, 3),
          .kv_heads = kv_heads,
          .head_size = pick_from<size_t>({2, 6, 16}),
          .biases = one_in(2),
          .qk_norm = one_in(2),
          .tied = one_in(2),
          .gated_attention = one_in(2),
          .moe = {experts, pick(1, 2), pick(2, 70), one_in(2), one_in(2)},
          .delta = {static_cast<unsigned>(pick(0, (1U << layers) - 1)), key_heads,
                    key_heads * pick(1, 3), pick(1, 9), pick(1, 20), pick(1, 4), one_in(2)}};
}

graph::Layout pick_layout(size_t layers) {
  const size_t pipeline = pick(1, layers);
  return {pick(pipeline > 1 ? 1 : 2, 8 / pipeline), pipeline, pick_from<size_t>({1, 1, 7, 64})};
}

TEST(ShardedBackend, AnyLayoutGivesTheBitsOfOneRank) {
  check_property(150, [] {
    const Shape shape = pick_shape();
    const graph::Graph graph = with_cache_scales(
        with_formats(TinyDecoder::build(shape), kFormats, pick(0, kFormats.size())));
    const std::vector<TokenId> tokens = random_tokens(pick(1, 20), shape.vocabulary);
    const std::vector<std::optional<DType>> caches{{}, DType::kE4m3};
    const cpu::Options options =
        sized_for(graph, {kDTypes[pick(0, 2)], {}, cpu::select_kernels(), pick_from(caches)},
                  tokens.size(), tokens.size());
    const graph::Adapter adapter = random_adapter(
        graph, {pick(0, 5), one_in(2), one_in(2), one_in(3), DType::kF32, pick(1, 3)});
    const auto run = [&](Backend& backend, size_t chunk) {
      const auto loaded = backend.load(adapter);
      return logits_of(backend, tokens, chunk, options.capacity.state_blocks, loaded.get());
    };
    ThreadPool pool(1);
    const Matrix expected = run(*cpu::make_backend(graph, options, pool), tokens.size());
    RC_ASSERT(options.kernels.all_finite(expected.values().data(), expected.values().size()));

    const Rig rig(graph, pick_layout(shape.layers), options);
    RC_ASSERT(bits_of(run(*rig.backend, pick(1, 20)).values()) == bits_of(expected.values()));
    if (!one_in(3)) return;
    const verify::Drift drift =
        verify::trace_drift(*rig.backend, options.capacity, tokens, pool, &adapter);
    RC_ASSERT(drift.fault.value_or("") == "");
  });
}

TEST(ShardedBackend, ATowerGivesTheBitsOfOneRank) {
  const graph::Graph tower = tiny_tower();
  const cpu::Options options{DType::kBf16, PatchStep::capacity_for(tower, 6),
                             cpu::select_kernels()};
  ThreadPool pool(1);
  const Matrix expected = features_of(*cpu::make_backend(tower, options, pool), tower, 2, 3);
  for (size_t ranks = 2; ranks <= 5; ++ranks) {
    const Matrix actual = features_of(*Rig(tower, {ranks}, options).backend, tower, 2, 3);
    EXPECT_EQ(bits_of(actual.values()), bits_of(expected.values())) << ranks << " ranks";
  }
}

// Two sequences share a long step, and then each starts again from a snapshot of it.
TEST(ShardedBackend, StagesThatOverlapKeepTheBitsAndTheSnapshots) {
  constexpr size_t kLength = 160;
  const graph::Graph graph = TinyDecoder::build({.layers = 3, .delta = {0b101}});
  cpu::Options options = options_for(graph, 2 * kLength);
  const size_t state = options.capacity.state_blocks;
  options.capacity.blocks = 2 * (blocks_for(kLength) + 2 * state);
  const std::vector<TokenId> tokens = random_tokens(kLength, graph.vocabulary_size());
  const auto run = [&](Backend& backend) {
    std::vector<BlockId> blocks(options.capacity.blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    const std::array<size_t, 2> lengths{80, 131};  // At the end of a part, and within one.
    std::array<Snapshot, 2> snapshots;
    std::array<Step, 2> steps;
    for (size_t i = 0; i < 2; ++i) {
      const auto own = std::span(blocks).subspan(i * blocks.size() / 2, blocks.size() / 2);
      const auto kept = own.last(2 * state).first(state);
      snapshots[i] = {lengths[i], {kept.begin(), kept.end()}};
      Chunk& chunk = steps[0].add(tokens, 0, own, 100);
      chunk.state = own.last(state);
      chunk.snapshots = {&snapshots[i], 1};
      steps[1].add(std::span(tokens).subspan(lengths[i]), lengths[i], own, 1).state = kept;
    }
    Matrix logits;
    for (const Step& step : steps) {
      const MatrixView rows = backend.run(step, {});
      for (size_t row = 0; row < rows.rows; ++row) logits.append(rows.row(row));
    }
    return bits_of(logits.values());
  };
  ThreadPool pool(1);
  const auto expected = run(*cpu::make_backend(graph, options, pool));
  EXPECT_EQ(run(*Rig(graph, {1, 3}, options, true).backend), expected);
  EXPECT_EQ(run(*Rig(graph, {2, 2}, options, true).backend), expected);
}

TEST(Shard, HoldsOnlyItsShareOfWeightsAndCache) {
  const graph::Graph graph = graph::select_early(TinyDecoder::build({.vocabulary = 400,
                                                                     .hidden = 40,
                                                                     .intermediate = 80,
                                                                     .heads = 8,
                                                                     .kv_heads = 4,
                                                                     .tied = true}));
  const auto bytes_of = [](const graph::Graph& each) {
    size_t bytes = 0;
    for (const graph::Weight& matrix : matrices_of(each)) bytes += matrix.bytes();
    return bytes;
  };
  for (size_t rank = 0; rank < 4; ++rank) {
    const graph::Graph own = graph::shard(graph, {4}, rank).graph;
    EXPECT_EQ(4 * bytes_of(own), bytes_of(graph));
    EXPECT_EQ(own.caches.size(), 2);
    EXPECT_EQ(own.caches[0].heads, 1);
    EXPECT_EQ(graph::shard(graph, {8}, 2 * rank).graph.caches[0].heads, 1);
    EXPECT_EQ(graph::shard(graph, {2, 2}, rank).graph.caches.size(), 1);
    const auto gathers = [](const graph::Node& node) {
      return node.as<graph::AllGather>() != nullptr;
    };
    EXPECT_EQ(std::ranges::count_if(own.nodes, gathers), 1 + 2 * 4);
  }
  EXPECT_THAT(error_of([&] { graph::shard(graph, {1, 3}, 0); }), HasSubstr("the model has 2"));
}

class Faults : public testing::Test {
 protected:
  // Changes one node of rank 2.
  static Rig::Tamper in_node(std::string_view name, const std::function<void(graph::Op&)>& edit) {
    return [=](graph::Graph shard, size_t rank) {
      if (rank == 2) edit(std::ranges::find(shard.nodes, name, &graph::Node::name)->op);
      return shard;
    };
  }

  std::string self_check_of(const Rig& rig) {
    return error_of([&] {
      verify::self_check(*rig.backend, options_.capacity, tokens_, verify::Depth::kFull, pool_);
    });
  }

  const graph::Graph graph_ = TinyDecoder::build({});
  const std::vector<TokenId> tokens_ = random_tokens(5, graph_.vocabulary_size());
  const cpu::Options options_ = options_for(graph_, 64);
  ThreadPool pool_{1};
};

TEST_F(Faults, TheSelfCheckFindsOneRanksWrongWeights) {
  EXPECT_EQ(self_check_of({graph_, {2, 2}, options_}), "(no error)");
  const Rig rig(graph_, {3}, options_, false, in_node("1.down", [](graph::Op& op) {
                  graph::Weight& weight = std::get<graph::Linear>(op).weight;
                  weight = checkpoint::random_weight("other", weight.dtype(), weight.rows(),
                                                     weight.columns());
                }));
  EXPECT_THAT(self_check_of(rig), HasSubstr("self-check failed at 1.down"));
}

TEST_F(Faults, RanksThatDisagreeAreNamed) {
  const auto edit = [](graph::Op& op) { std::get<graph::Norm>(op).offset = 0.1F; };
  EXPECT_THAT(self_check_of({graph_, {3}, options_, false, in_node("1.norm1", edit)}),
              HasSubstr("ranks 0 and 2 disagree on 1.norm1"));
}

TEST_F(Faults, ARankThatCannotLoadIsNamed) {
  const auto edit = [](graph::Op& /*op*/) { fail("no such file"); };
  EXPECT_EQ(error_of([&] { const Rig rig(graph_, {3}, options_, false, in_node("head", edit)); }),
            "rank 2: no such file");
}

TEST_F(Faults, ARankThatFailsInAStepEndsEveryStep) {
  const auto edit = [](graph::Op& op) { --std::get<graph::AllGather>(op).shares[0].count; };
  const Rig rig(graph_, {3}, options_, false, in_node("0.act.gather", edit));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(error_of([&] { logits_of(*rig.backend, tokens_, 5); }), HasSubstr("rank 2 failed"));
  }
  EXPECT_TRUE(rig.group->failure());
}

TEST_F(Faults, AStepThatIsGivenUpLeavesTheRanksInStep) {
  const Rig rig(graph_, {2, 2}, options_);
  const Matrix expected = logits_of(*rig.backend, tokens_, 5);
  for (const bool only_watches : {false, true}) {
    for (int groups : {1, 4, 11}) {
      const auto object = [&](const Trace& /*trace*/, const Step& /*step*/) {
        if (--groups == 0) fail("enough");
      };
      FixedBatch batch(*rig.backend, options_.capacity, 1, tokens_.size());
      const FixedBatch::Hooks hooks{.on_trace = object, .only_watches = only_watches};
      EXPECT_EQ(error_of([&] { batch.append({&tokens_, 1}, FixedBatch::Wanted::kAll, hooks); }),
                "enough");
      EXPECT_EQ(bits_of(logits_of(*rig.backend, tokens_, 5).values()), bits_of(expected.values()));
    }
  }
}

TEST_F(Faults, AnAdapterSurvivesItsJourneyAndACutMessageIsRefused) {
  const graph::Adapter adapter = random_adapter(graph_, {3, true, true, true, DType::kF16});
  collective::Writer message;
  write_adapter(adapter, message);
  collective::Reader whole(message.bytes());
  const auto backend = cpu::make_backend(graph_, options_, pool_);
  const auto run = [&](const graph::Adapter& each) {
    return bits_of(logits_of(*backend, tokens_, 5, 0, backend->load(each).get()).values());
  };
  EXPECT_EQ(run(read_adapter(whole)), run(adapter));
  collective::Reader half(message.bytes().first(message.bytes().size() / 2));
  EXPECT_THAT(error_of([&] { read_adapter(half); }), HasSubstr("cut short"));
}

}  // namespace
}  // namespace isoline::backends::sharded
