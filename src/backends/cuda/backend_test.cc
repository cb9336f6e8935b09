#include "backends/cuda/backend.h"

#include <gmock/gmock.h>

#include <cstring>

#include "backends/cuda/probes.h"
#include "base/random.h"
#include "graph/quantize.h"
#include "support/agreement.h"
#include "support/errors.h"
#include "support/formats.h"
#include "support/property.h"
#include "support/tiny_decoder.h"
#include "support/unfused_ops.h"

namespace isoline::backends::cuda {
namespace {

using namespace isoline::test;
using ::testing::HasSubstr;

constexpr std::array kAllTypes{DType::kBf16, DType::kF16, DType::kF32};

BackendOptions options_for(DType dtype, size_t tokens, std::optional<DType> cache = {}) {
  return {.dtype = dtype, .capacity{tokens, tokens, blocks_for(tokens)}, .cache = cache};
}

std::vector<uint32_t> bits_on_gpu(const graph::Graph& graph, const BackendOptions& options,
                                  const Settings& settings, size_t chunk) {
  ThreadPool pool(1);
  const auto tokens = random_tokens(options.capacity.tokens, graph.vocabulary_size());
  return test::bits_of(
      logits_of(*make_backend(graph, options, settings, pool), tokens, chunk).values());
}

void expect_the_cpus_bits(const graph::Graph& graph, const BackendOptions& options, size_t chunk) {
  ThreadPool pool(1);
  const auto tokens = random_tokens(options.capacity.tokens, graph.vocabulary_size());
  const auto cpu = cpu::make_backend(graph,
                                     {options.dtype, options.capacity, cpu::select_kernels(),
                                      options.cache, options.activation_bits},
                                     pool);
  const Matrix expected = logits_of(*cpu, tokens, tokens.size());
  ASSERT_TRUE(std::isfinite(expected.values().back()));
  EXPECT_TRUE(bits_on_gpu(graph, options, {.is_portable = true}, chunk) ==
              test::bits_of(expected.values()))
      << name_of(options.dtype);
}

// Each op is within its bound of the reference, and neither the chunks nor the tiles change a bit.
void expect_sound_native_numerics(const graph::Graph& graph, const BackendOptions& options,
                                  size_t chunk) {
  ThreadPool pool(1);
  const auto tokens = random_tokens(options.capacity.tokens, graph.vocabulary_size());
  const auto backend = make_backend(graph, options, {}, pool);
  EXPECT_EQ(verify::trace_drift(*backend, options.capacity, tokens, pool, nullptr).fault,
            std::nullopt)
      << name_of(options.dtype);
  backend->check_kernel_variants();
  EXPECT_TRUE(bits_on_gpu(graph, options, {.variant = 0}, chunk) ==
              test::bits_of(logits_of(*backend, tokens, tokens.size()).values()))
      << name_of(options.dtype);
}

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
        {"WideHeads", {.layers = 1, .heads = 2, .head_size = 130, .qk_norm = true}},
        {"ManyQueriesToAKey", {.layers = 1, .heads = 50, .kv_heads = 1, .head_size = 2}, 20, 1},
        {"BiasesAndTiedHead", {.biases = true, .tied = true, .turned = 6}, 20},
        {"DeepMatmuls", {.intermediate = 2051, .layers = 1}, 9, 4},
        {"WindowOfOne", {.window = 1}, 20},
        {"WindowAcrossSegments", {.qk_norm = true, .window = 100}, 530, 21},
    }),
    [](const auto& each) { return each.param.name; });

TEST_P(Decoders, PortableNumericsGiveTheCpusBits) {
  Model model = GetParam();
  for (size_t i = 0; i < kAllTypes.size(); ++i) {
    model.shape.stored = kAllTypes[(i + model.tokens / 10) % kAllTypes.size()];
    expect_the_cpus_bits(TinyDecoder::build(model.shape), options_for(kAllTypes[i], model.tokens),
                         model.chunk);
  }
}

TEST_P(Decoders, NativeNumericsAreSound) {
  const graph::Graph graph = TinyDecoder::build(GetParam().shape);
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    expect_sound_native_numerics(graph, options_for(dtype, GetParam().tokens), GetParam().chunk);
  }
}

class Formats : public ::testing::TestWithParam<Format> {
 protected:
  const graph::Graph graph = with_formats(
      TinyDecoder::build({.hidden = 70, .intermediate = 290, .layers = 1, .biases = true}),
      {GetParam()});
};

INSTANTIATE_TEST_SUITE_P(All, Formats, ::testing::ValuesIn(kFormats),
                         [](const auto& each) { return each.param.name; });

TEST_P(Formats, PortableNumericsGiveTheCpusBits) {
  for (const DType dtype : kAllTypes) expect_the_cpus_bits(graph, options_for(dtype, 19), 17);
}

TEST_P(Formats, NativeNumericsAreSound) {
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    expect_sound_native_numerics(graph, options_for(dtype, 11), 5);
  }
}

TEST(MixedFormats, GiveTheCpusBitsAtAnyActivationBits) {
  for (size_t first = 0; first < kFormats.size(); first += 3) {
    BackendOptions options = options_for(DType::kBf16, 5);
    options.activation_bits = first % 2 == 0 ? 8 : 16;
    expect_the_cpus_bits(with_formats(TinyDecoder::build({}), kFormats, first), options, 3);
  }
}

TEST(QuantizingAtLoad, GivesTheCpusBits) {
  for (const Code code : {Code::kUint4, Code::kUint8, Code::kE4m3}) {
    using enum checkpoint::Granularity;
    const graph::Recipe recipe{{code, code == Code::kE4m3 ? kChannel : kSmallGroup}, true};
    const graph::Graph graph = graph::quantize(TinyDecoder::build({.tied = true}), recipe);
    expect_the_cpus_bits(graph, options_for(DType::kBf16, 5), 3);
  }
}

TEST(Fp8Cache, WorksInBothNumerics) {
  const graph::Graph graph = with_cache_scales(TinyDecoder::build({.layers = 1, .qk_norm = true}));
  for (const DType cache : {DType::kE4m3, DType::kE5m2}) {
    const DType dtype = cache == DType::kE4m3 ? DType::kBf16 : DType::kF16;
    expect_the_cpus_bits(graph, options_for(dtype, 270, cache), 4);
    expect_sound_native_numerics(graph, options_for(dtype, 270, cache), 29);
  }
}

TEST(GeneralOps, WorkInBothNumerics) {
  const graph::Graph graph = graph_of_general_ops(/*with_experts=*/false);
  for (const DType dtype : kAllTypes) expect_the_cpus_bits(graph, options_for(dtype, 9), 4);
  expect_sound_native_numerics(graph, options_for(DType::kBf16, 9), 4);
}

// Sequences of any lengths share steps in any chunks, on scattered blocks that hold stale NaNs.
TEST(Batching, ChangesNoBit) {
  constexpr size_t kSequences = 3;
  constexpr size_t kBlocksEach = 5;
  ThreadPool pool(1);
  const graph::Graph graph = TinyDecoder::build({.layers = 1, .poisoned = true});
  const BackendOptions options{DType::kBf16, {900, 900, kSequences * kBlocksEach}};
  const auto backend = make_backend(graph, options, {}, pool);
  const auto alone = make_backend(graph, options, {.uses_graphs = false}, pool);
  check_property(3, [&] {
    logits_of(*backend, std::vector<TokenId>(900, kPoison), 900);
    std::vector<std::vector<TokenId>> tokens;
    std::vector<std::vector<BlockId>> tables(kSequences);
    for (size_t i = 0; i < kSequences; ++i) {
      tokens.push_back(random_tokens(pick(i == 0 ? 260 : 1, 290), graph.vocabulary_size(), i));
      for (size_t j = kBlocksEach; j-- > 0;)
        tables[i].push_back(static_cast<BlockId>(j * kSequences + i));
    }
    std::vector<Matrix> logits(kSequences);
    for (bool goes_on = true; std::exchange(goes_on, false);) {
      Step step;
      std::vector<size_t> owners;
      for (size_t i = 0; i < kSequences; ++i) {
        const size_t done = logits[i].rows();
        const size_t count =
            std::min(pick_from<size_t>({1, 1, 3, 40, 130}), tokens[i].size() - done);
        if (count > 0) step.add(std::span(tokens[i]).subspan(done, count), done, tables[i], count);
        owners.insert(owners.end(), count, i);
        goes_on |= count > 0;
      }
      const MatrixView rows = backend->run(step, {});
      for (size_t row = 0; row < rows.rows; ++row) logits[owners[row]].append(rows.row(row));
    }
    for (size_t i = 0; i < kSequences; ++i) {
      RC_ASSERT(std::isfinite(logits[i].values().back()));
      RC_ASSERT(test::bits_of(logits[i].values()) ==
                test::bits_of(logits_of(*alone, tokens[i], 300).values()));
    }
  });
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
      std::vector<MmaFragments> actual(64);
      std::memcpy(actual.data(), halves.data(), 2 * halves.size());
      std::vector<MmaFragments> expected = actual;
      multiply_on_gpu(stream, type, actual);
      for (MmaFragments& warp : expected) multiply_as_tensor_cores(*cores, type, warp);
      EXPECT_TRUE(
          std::ranges::equal(std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected))))
          << name_of(type) << ", with the mask " << mask;
    }
  }
}

TEST(Footprint, IsWhatLoadingTakes) {
  ThreadPool pool(1);
  const graph::Graph graph = with_formats(TinyDecoder::build({}), kFormats);
  const BackendOptions options = options_for(DType::kBf16, 100);
  const Footprint planned = footprint(graph, options, /*is_portable=*/false);
  const size_t before = Gpu::get().memory().free;
  const auto backend = make_backend(graph, options, {}, pool);
  constexpr size_t kGranule = size_t{2} << 20U;  // A real driver takes memory in these.
  const size_t all =
      planned.weights + planned.workspace + options.capacity.blocks * planned.per_block;
  const size_t taken = before - Gpu::get().memory().free;
  EXPECT_TRUE(Gpu::get().name().starts_with("emulated") ? taken == all
                                                        : taken <= all + 4 * kGranule);
}

TEST(Footprint, NamesWhatTheBackendCannotRun) {
  const auto refusal = [](const Shape& shape) {
    return error_of(
        [&] { footprint(TinyDecoder::build(shape), options_for(DType::kBf16, 8), false); });
  };
  EXPECT_THAT(refusal({.moe = {.experts = 3}}),
              HasSubstr("mixtures of experts yet (route at 0.route)"));
  EXPECT_THAT(refusal({.delta = {0b1}}), HasSubstr("Gated DeltaNet"));
  EXPECT_THAT(refusal({.head_size = 258}), HasSubstr("or above 256"));
}

}  // namespace
}  // namespace isoline::backends::cuda
