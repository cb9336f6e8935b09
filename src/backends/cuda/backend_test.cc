#include "backends/cuda/backend.h"

#include <gmock/gmock.h>

#include <cstring>
#include <set>

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/cuda/probes.h"
#include "base/random.h"
#include "graph/quantize.h"
#include "support/errors.h"
#include "support/formats.h"
#include "support/gpu_agreement.h"
#include "support/property.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"
#include "support/tiny_tower.h"
#include "support/unfused_ops.h"

namespace isoline::backends::cuda {
namespace {

using namespace isoline::test;
using ::testing::HasSubstr;

constexpr std::array kAllTypes{DType::kBf16, DType::kF16, DType::kF32};

struct Model {
  const char* name;
  Shape shape;
  size_t tokens = 70;
  size_t chunk = 9;
};

class Decoders : public ::testing::TestWithParam<Model> {};

INSTANTIATE_TEST_SUITE_P(
    Models, Decoders,
    ::testing::ValuesIn(std::vector<Model>{
        {"OddSizes", {}},
        {"WholeTiles",
         {.vocabulary = 128, .hidden = 128, .intermediate = 256, .head_size = 128},
         20},
        {"HeadsInQuadsAcrossSegments",
         {.hidden = 264, .layers = 1, .heads = 4, .kv_heads = 2, .head_size = 64, .qk_norm = true},
         270,
         3},
        {"PartlyTurnedHeadsInQuads",
         {.hidden = 12, .layers = 1, .heads = 2, .head_size = 252, .window = 40, .turned = 24},
         80,
         1},
        {"WideHeads", {.layers = 1, .heads = 2, .head_size = 130, .qk_norm = true}},
        {"ManyQueriesToAKey", {.layers = 1, .heads = 50, .kv_heads = 1, .head_size = 2}, 20, 1},
        {"BiasesAndTiedHead", {.biases = true, .tied = true, .turned = 6}, 20},
        {"DeepMatmuls", {.intermediate = 2051, .layers = 1}, 9, 4},
        {"WindowOfOne", {.window = 1}, 20},
        {"WindowAcrossSegments", {.qk_norm = true, .window = 100}, 530, 21},
        {"Experts", {.moe = {.experts = 5, .shared = true}}, 40},
        {"ExpertsInWholeTiles",
         {.hidden = 64, .layers = 1, .moe = {70, 4, 32, /*renormalize=*/false}},
         10},
        {"RowsInQuads",
         {.hidden = 1060, .layers = 2, .moe = {3, 2, 8, true, true}, .delta = {0b01, 1, 2, 8, 12}},
         3,
         2},
        {"OneExpertForAll", {.layers = 1, .moe = {1, 1}}, 30},
        {"GatedDeltaNet", {.gated_attention = true, .delta = {0b01}}, 70, 34},
        {"WideGatedDeltaNet",
         {.layers = 1, .delta = {0b1, 1, 2, 128, 270, 1, /*interleaved=*/true}},
         20},
    }),
    [](const auto& each) { return each.param.name; });

TEST_P(Decoders, PortableNumericsGiveTheCpusBits) {
  Model model = GetParam();
  for (size_t i = 0; i < kAllTypes.size(); ++i) {
    model.shape.stored = kAllTypes[(i + model.tokens / 10) % kAllTypes.size()];
    const graph::Graph graph = TinyDecoder::build(model.shape);
    expect_the_cpus_bits(graph, gpu_options(graph, kAllTypes[i], model.tokens), model.chunk);
  }
}

TEST_P(Decoders, NativeNumericsAreSound) {
  const graph::Graph graph = TinyDecoder::build(GetParam().shape);
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    expect_sound_native_numerics(graph, gpu_options(graph, dtype, GetParam().tokens),
                                 GetParam().chunk);
  }
}

class Formats : public ::testing::TestWithParam<Format> {
 protected:
  const graph::Graph graph =
      with_formats(TinyDecoder::build({.hidden = 70,
                                       .intermediate = 290,
                                       .layers = 1,
                                       .biases = true,
                                       .moe = {.experts = 3, .width = 40, .shared = true}}),
                   {GetParam()});
};

INSTANTIATE_TEST_SUITE_P(All, Formats, ::testing::ValuesIn(kFormats),
                         [](const auto& each) { return each.param.name; });

TEST_P(Formats, PortableNumericsGiveTheCpusBits) {
  for (const DType dtype : kAllTypes)
    expect_the_cpus_bits(graph, gpu_options(graph, dtype, 19), 17);
}

TEST_P(Formats, NativeNumericsAreSound) {
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    expect_sound_native_numerics(graph, gpu_options(graph, dtype, 11), 5);
  }
}

// Each warp of a sliced tile then goes round its stages.
TEST(DeepMatmuls, GiveTheSameBitsWhenSliced) {
  const graph::Graph plain = TinyDecoder::build(
      {.vocabulary = 16, .hidden = 20, .intermediate = 7000, .layers = 1, .heads = 2});
  for (const char* name : {"Plain", "Fp8", "Fp8In128", "RotatedInt4", "Int4In32"}) {
    SCOPED_TRACE(name);
    ThreadPool pool(1);
    const graph::Graph graph = with_formats(plain, {format_named(name)});
    const BackendOptions options = gpu_options(graph, DType::kBf16, 4);
    const auto sliced = make_backend(graph, options, {.uses_wgmma = false}, pool);
    const auto whole = make_backend(graph, options, {.uses_wgmma = false, .variant = 2}, pool);
    EXPECT_TRUE(bits_from(*sliced, graph, options.capacity, 3) ==
                bits_from(*whole, graph, options.capacity, 4));
  }
}

TEST(MixedFormats, GiveTheCpusBitsAtAnyActivationBits) {
  for (size_t first = 0; first < kFormats.size(); first += 3) {
    const graph::Graph graph =
        with_formats(TinyDecoder::build({.moe = {.experts = 4, .shared = true}}), kFormats, first);
    BackendOptions options = gpu_options(graph, DType::kBf16, 5);
    options.activation_bits = first % 2 == 0 ? 8 : 16;
    expect_the_cpus_bits(graph, options, 3);
  }
}

TEST(QuantizingAtLoad, GivesTheCpusBits) {
  for (const Code code : {Code::kUint4, Code::kUint8, Code::kE4m3}) {
    using checkpoint::Granularity;
    const graph::Recipe recipe{
        {code, code == Code::kE4m3 ? Granularity::kChannel : Granularity::kRotated}, true};
    const graph::Graph graph =
        graph::quantize(TinyDecoder::build({.tied = true, .moe = {.experts = 3}}), recipe);
    expect_the_cpus_bits(graph, gpu_options(graph, DType::kBf16, 5), 3);
  }
}

TEST(Fp8Cache, WorksInBothNumerics) {
  const graph::Graph graph = with_cache_scales(TinyDecoder::build({.layers = 1, .qk_norm = true}));
  for (const DType cache : {DType::kE4m3, DType::kE5m2}) {
    const DType dtype = cache == DType::kE4m3 ? DType::kBf16 : DType::kF16;
    expect_the_cpus_bits(graph, gpu_options(graph, dtype, 270, cache), 4);
    expect_sound_native_numerics(graph, gpu_options(graph, dtype, 270, cache), 29);
  }
}

// Later cache blocks then have scores far above the earlier ones', whose sums must be rescaled.
TEST(PeakedAttention, IsSoundInPrefillAndDecoding) {
  graph::Graph graph = TinyDecoder::build({.layers = 1, .qk_norm = true});
  for (graph::Node& node : graph.nodes) {
    if (auto* attention = std::get_if<graph::Attention>(&node.op)) attention->scale *= 12;
  }
  expect_sound_native_numerics(graph, gpu_options(graph, DType::kBf16, 330), 2);
  expect_sound_native_numerics(graph, gpu_options(graph, DType::kF16, 330), 11);
}

TEST(GeneralOps, WorkInBothNumerics) {
  const graph::Graph graph = graph_of_general_ops(/*with_experts=*/true);
  for (const DType dtype : kAllTypes) expect_the_cpus_bits(graph, gpu_options(graph, dtype, 9), 4);
  expect_sound_native_numerics(graph, gpu_options(graph, DType::kBf16, 9), 4);
}

TEST(Adapters, WorkInBothNumericsOnAnyFormat) {
  const std::vector<AdapterShape> shapes{
      {.rank = 5},
      {.rank = 11, .gains = true, .stored = DType::kBf16},
      {.rank = 2, .biases = true, .expert_stride = 2},
      {.rank = 1, .weights = true, .stored = DType::kF16, .expert_stride = 3},
      {.biases = true, .weights = true, .stored = DType::kBf16}};
  const Shape shape{
      .biases = true, .qk_norm = true, .moe = {.experts = 3, .shared = true}, .delta = {0b10}};
  for (size_t i = 0; i < shapes.size(); ++i) {
    SCOPED_TRACE(i);
    const graph::Graph graph = with_formats(TinyDecoder::build(shape), kFormats, 3 * i);
    const graph::Adapter adapter = random_adapter(graph, shapes[i]);
    for (const DType dtype : kAllTypes) {
      expect_the_cpus_bits(graph, gpu_options(graph, dtype, 11), 10, &adapter);
    }
    expect_sound_native_numerics(graph, gpu_options(graph, kAllTypes[i % 2], 11), 3, &adapter);
  }
}

// Many rows share a reading of an adapter's weights, and few do not.
TEST(Adapters, GiveTheSameBitsToManyRowsAsToFew) {
  const graph::Graph graph = TinyDecoder::build({.intermediate = 290, .layers = 1});
  const graph::Adapter adapter = random_adapter(graph, {.rank = 19, .stored = DType::kBf16});
  expect_the_cpus_bits(graph, gpu_options(graph, DType::kBf16, 69), 69, &adapter);
  expect_sound_native_numerics(graph, gpu_options(graph, DType::kBf16, 69), 9, &adapter);
}

// With several tiles for each block, more records than stages, and experts of uneven loads.
TEST(Wgmma, GivesTheBitsOfMma) {
  if (!Gpu::get().has_wgmma()) GTEST_SKIP() << "only Hopper has it";
  ThreadPool pool(1);
  const graph::Graph plain =
      TinyDecoder::build({.hidden = 70,
                          .intermediate = 700,
                          .layers = 1,
                          .biases = true,
                          .moe = {.experts = 2, .width = 270, .shared = true}});
  using enum checkpoint::Granularity;
  graph::Graph with_gelu = plain;
  for (graph::Node& node : with_gelu.nodes) {
    if (auto* glu = std::get_if<graph::Glu>(&node.op)) glu->fn = ActivationFn::kGelu;
  }
  // A gate and an up projection of two formats have a launch each.
  const std::vector<Format> mixed{format_named("Plain"), format_named("Fp8")};
  const std::vector<std::tuple<graph::Graph, DType, uint32_t>> cases{
      {plain, DType::kBf16, kMostTiles - 1},
      {TinyDecoder::build({.intermediate = 450, .layers = 1}), DType::kF16, kMostTiles - 2},
      {with_gelu, DType::kF16, kMostTiles - 3},
      {with_formats(with_gelu, mixed, 0), DType::kBf16, kMostTiles - 4},
      {with_formats(plain, mixed, 1), DType::kBf16, kMostTiles - 1},
      {graph::quantize(plain, {{Code::kE4m3, kChannel}}), DType::kF16, kMostTiles - 1},
      {with_formats(plain, {format_named("Fp8In128")}), DType::kBf16, 3},
      {graph::quantize(plain, {{Code::kUint8, kRotated}}), DType::kBf16, 3},
      {graph::quantize(with_gelu, {{Code::kUint4, kRotated}}), DType::kF16, 4},
      {with_formats(plain, {format_named("Int4In128WithZeros")}), DType::kBf16, 4}};
  for (const auto& [graph, dtype, variant] : cases) {
    const BackendOptions options = gpu_options(graph, dtype, 140);
    const auto with = make_backend(graph, options, {.variant = variant}, pool);
    const auto without = make_backend(graph, options, {.uses_wgmma = false}, pool);
    EXPECT_THAT(with->describe(), HasSubstr("wgmma"));
    EXPECT_TRUE(bits_from(*with, graph, options.capacity, 139) ==
                bits_from(*without, graph, options.capacity, 140));
  }
}

TEST(Tower, GivesTheCpusBits) {
  ThreadPool pool(1);
  const graph::Graph tower = tiny_tower();
  for (const auto& [dtype, side] : {std::pair(DType::kBf16, size_t{9}), {DType::kF32, 1}}) {
    const BackendOptions options{dtype, PatchStep::capacity_for(tower, side * side)};
    const auto bits = [&, side = side](const std::unique_ptr<Backend>& backend) {
      return test::bits_of(features_of(*backend, tower, side, side).values());
    };
    EXPECT_TRUE(bits(make_backend(tower, options, {.is_portable = true}, pool)) ==
                bits(cpu::make_device()->make_backend(tower, options, pool, nullptr)));
  }
}

TEST(ExpertsOnTheHost, WorkInBothNumerics) {
  const graph::Graph graph =
      with_formats(TinyDecoder::build({.moe = {.experts = 4, .shared = true}}), kFormats);
  const graph::Adapter adapter = random_adapter(graph, {.rank = 3, .expert_stride = 2});
  for (const auto& [dtype, tokens] : {std::pair(DType::kBf16, size_t{260}), {DType::kF16, 7}}) {
    BackendOptions options = gpu_options(graph, dtype, tokens);
    options.host_expert_layers = dtype == DType::kBf16 ? 1 : 2;
    EXPECT_GT(footprint(graph, options, /*is_portable=*/false).on_host, 0);
    expect_the_cpus_bits(graph, options, 258, &adapter);
    if (tokens < 10) expect_sound_native_numerics(graph, options, 4);
  }
}

// Sequences of any lengths and adapters share steps in any chunks, on scattered blocks that hold
// stale NaNs.
TEST(Batching, ChangesNoBit) {
  constexpr size_t kSequences = 3;
  constexpr size_t kLongest = 290;
  ThreadPool pool(1);
  const graph::Graph graph = TinyDecoder::build(
      {.hidden = 21, .intermediate = 9, .poisoned = true, .moe = {.experts = 3}, .delta = {0b01}});
  BackendOptions options = gpu_options(graph, DType::kBf16, kLongest);
  const size_t state = options.capacity.state_blocks;
  const size_t each = options.capacity.blocks;
  options.capacity = {900, 900, kSequences * each, state};
  const auto backend = make_backend(graph, options, {}, pool);
  const auto alone = make_backend(graph, options, {.uses_graphs = false}, pool);
  const std::array adapters{
      random_adapter(graph, {.rank = 3}), graph::Adapter(),
      random_adapter(graph, {.rank = 9, .weights = true, .expert_stride = 2})};
  const std::vector<std::shared_ptr<const LoadedAdapter>> loaded{
      backend->load(adapters[0]), {}, backend->load(adapters[2])};
  logits_of(*backend, std::vector<TokenId>(900, kPoison), 900, state);
  check_property(2, [&] {
    std::vector<std::vector<TokenId>> tokens;
    std::vector<std::vector<BlockId>> tables(kSequences);
    for (size_t i = 0; i < kSequences; ++i) {
      tokens.push_back(
          random_tokens(i == 0 ? pick(260, kLongest) : pick(1, 80), graph.vocabulary_size(), i));
      for (size_t j = each; j-- > 0;) tables[i].push_back(static_cast<BlockId>(j * kSequences + i));
    }
    std::vector<Matrix> logits(kSequences);
    for (bool goes_on = true; std::exchange(goes_on, false);) {
      Step step;
      std::vector<size_t> owners;
      for (size_t i = 0; i < kSequences; ++i) {
        const size_t done = logits[i].rows();
        const size_t count =
            std::min(pick_from<size_t>({1, 1, 3, 40, 130}), tokens[i].size() - done);
        if (count == 0) continue;
        step.add(std::span(tokens[i]).subspan(done, count), done, tables[i], count, loaded[i].get())
            .state = std::span(tables[i]).last(state);
        owners.insert(owners.end(), count, i);
        goes_on = true;
      }
      const MatrixView rows = backend->run(step, {});
      for (size_t row = 0; row < rows.rows; ++row) logits[owners[row]].append(rows.row(row));
    }
    for (size_t i = 0; i < kSequences; ++i) {
      const auto own = loaded[i] ? alone->load(adapters[i]) : nullptr;
      RC_ASSERT(std::isfinite(logits[i].values().back()));
      RC_ASSERT(test::bits_of(logits[i].values()) ==
                test::bits_of(logits_of(*alone, tokens[i], 300, state, own.get()).values()));
    }
  });
}

TEST(Snapshots, HoldTheStateAtTheirLength) {
  ThreadPool pool(1);
  const graph::Graph graph = TinyDecoder::build({.layers = 1, .delta = {0b1}});
  BackendOptions options = gpu_options(graph, DType::kBf16, 50);
  const size_t state = options.capacity.state_blocks;
  options.capacity.blocks = 1 + 4 * state;
  const auto backend = make_backend(graph, options, {}, pool);
  std::vector<BlockId> blocks(options.capacity.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  const std::vector<TokenId> tokens = random_tokens(50, graph.vocabulary_size());
  std::vector<Snapshot> snapshots;
  for (const size_t length : {2, 37, 49}) {
    const auto own = std::span(blocks).subspan(1 + (1 + snapshots.size()) * state, state);
    snapshots.push_back({length, {own.begin(), own.end()}});
  }
  const auto last_logits = [&](size_t first, std::span<const BlockId> from,
                               std::span<const Snapshot> wanted) {
    Step step;
    Chunk& chunk = step.add(std::span(tokens).subspan(first), first, blocks, 1);
    chunk.state = from;
    chunk.snapshots = wanted;
    return test::bits_of(backend->run(step, {}).row(0));
  };
  const std::vector<uint32_t> expected =
      last_logits(0, std::span(blocks).subspan(1, state), snapshots);
  for (const Snapshot& snapshot : snapshots) {
    EXPECT_EQ(last_logits(snapshot.length, snapshot.blocks, {}), expected) << snapshot.length;
  }
}

TEST(TensorCores, AreOfAKnownClass) { EXPECT_NE(probe_tensor_cores(Stream(Gpu::get())), nullptr); }

// Any bits at all, and so infinities, NaNs and subnormals too.
TEST(TensorCores, FollowTheirModelOnExtremeValues) {
  const Stream stream(Gpu::get());
  const TensorCoreClass* cores = probe_tensor_cores(stream);
  ASSERT_NE(cores, nullptr);
  const RandomStream random(0);
  uint64_t counter = 0;
  for (const DType type : {DType::kBf16, DType::kF16}) {
    for (const uint16_t mask : std::initializer_list<uint16_t>{0xFFFF, 0xBFFF, 0x9FFF, 0x81FF}) {
      std::vector<uint16_t> halves(64 * sizeof(MmaFragments) / 2);
      for (uint16_t& half : halves) half = static_cast<uint16_t>(random.bits(counter++) & mask);
      std::vector<MmaFragments> given(64);
      std::memcpy(given.data(), halves.data(), 2 * halves.size());
      std::vector<MmaFragments> expected = given;
      for (MmaFragments& warp : expected) multiply_as_tensor_cores(*cores, type, warp);
      for (const bool uses_wgmma : std::set{false, Gpu::get().has_wgmma()}) {
        std::vector<MmaFragments> actual = given;
        multiply_on_gpu(stream, type, actual, uses_wgmma);
        EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(actual)),
                                       std::as_bytes(std::span(expected))))
            << name_of(type) << ", with the mask " << mask << (uses_wgmma ? ", by wgmma" : "");
      }
    }
  }
}

TEST(Footprint, IsWhatLoadingTakes) {
  ThreadPool pool(1);
  const graph::Graph graph =
      with_formats(TinyDecoder::build({.moe = {.experts = 3}, .delta = {0b1}}), kFormats);
  const BackendOptions options = gpu_options(graph, DType::kBf16, 100);
  const Footprint planned = footprint(graph, options, /*is_portable=*/false);
  const size_t before = Gpu::get().memory().free;
  // The check of wgmma would add a step's buffer, which the driver's share has room for.
  const auto backend = make_backend(graph, options, {.uses_wgmma = false}, pool);
  constexpr size_t kGranule = size_t{2} << 20U;  // A real driver takes memory in these.
  const size_t all =
      planned.weights + planned.workspace + options.capacity.blocks * planned.per_block;
  const size_t taken = before - Gpu::get().memory().free;
  EXPECT_TRUE(Gpu::get().name().starts_with("emulated") ? round_up(all, 256) == taken
                                                        : taken <= all + 4 * kGranule);
}

TEST(Footprint, NamesWhatTheBackendCannotRun) {
  const auto refusal = [](const Shape& shape) {
    return error_of([&] { footprint(TinyDecoder::build(shape), {DType::kBf16, {8, 8}}, false); });
  };
  EXPECT_THAT(refusal({.delta = {.layers = 1, .key_size = 129}}), HasSubstr("keys above 128"));
  EXPECT_THAT(refusal({.head_size = 578}), HasSubstr("or above 576"));
}

}  // namespace
}  // namespace isoline::backends::cuda
