// Native numerics on a CPU: on the simulated instructions, and on the real ones if there are any.

#include <gmock/gmock.h>

#include "backends/cpu/native_numerics.h"
#include "support/agreement.h"
#include "support/formats.h"
#include "support/kernel_calls.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::cpu {

// clang-format off
namespace simulated_avx512_amx_bf16 { extern const Kernels kKernels; }
// clang-format on

namespace {

using namespace isoline::test;

const Kernels& simulated() { return simulated_avx512_amx_bf16::kKernels; }

std::vector<const Kernels*> native_sets() {
  std::vector sets{&simulated()};
  if (native_kernels() != nullptr) sets.push_back(native_kernels());
  return sets;
}

// No size is a multiple of the unit's, and the sequence has two segments of keys.
constexpr Shape kUneven{.vocabulary = 23,
                        .hidden = 70,
                        .intermediate = 35,
                        .layers = 1,
                        .heads = 2,
                        .kv_heads = 1,
                        .head_size = 38,
                        .biases = true,
                        .stored = DType::kBf16,
                        .poisoned = true};
constexpr size_t kLength = 275;

Matrix logits_after_poison(const graph::Graph& graph, const Options& unsized, size_t chunk,
                           const graph::Adapter& adapter) {
  ThreadPool pool(2);
  const auto backend = make_backend(graph, sized_for(graph, unsized, kLength, kLength), pool);
  logits_of(*backend, std::vector<TokenId>(kLength, kPoison), kLength);
  return logits_of(*backend, random_tokens(kLength, graph.vocabulary_size()), chunk, 0,
                   backend->load(adapter).get());
}

class NativeNumerics : public ::testing::TestWithParam<const Kernels*> {};

INSTANTIATE_TEST_SUITE_P(EverySet, NativeNumerics, ::testing::ValuesIn(native_sets()),
                         [](const auto& set) { return set.param->name; });

TEST_P(NativeNumerics, AgreeWithTheReferenceWhateverTheChunks) {
  const graph::Graph plain = TinyDecoder::build(kUneven);
  const graph::Graph mixed = with_cache_scales(with_formats(plain, kFormats, 7));
  for (const auto& [graph, cache] :
       {std::pair(&plain, std::optional<DType>()), {&mixed, DType::kE4m3}}) {
    const Options options{DType::kBf16, {}, *GetParam(), cache};
    const graph::Adapter adapter = random_adapter(*graph, {.rank = 3});
    const Matrix whole = logits_after_poison(*graph, options, kLength, adapter);
    ASSERT_TRUE(GetParam()->all_finite(whole.values().data(), whole.values().size()));
    for (const size_t chunk : {1, 16, 17, 33}) {
      EXPECT_EQ(relative_error(logits_after_poison(*graph, options, chunk, adapter), whole), 0)
          << chunk;
    }
    EXPECT_EQ(first_fault(*graph, sized_for(*graph, options, 50, 50),
                          random_tokens(50, graph->vocabulary_size()), &adapter),
              std::nullopt);
  }
}

TEST_P(NativeNumerics, ChangeOnlyBf16) {
  const graph::Graph graph = TinyDecoder::build(kUneven);
  const graph::Adapter adapter = random_adapter(graph, {.rank = 3});
  for (const DType dtype : kDTypes) {
    const Options native{dtype, {}, *GetParam()};
    const Options portable{dtype, {}, select_kernels()};
    const double difference = relative_error(logits_after_poison(graph, native, 100, adapter),
                                             logits_after_poison(graph, portable, 100, adapter));
    EXPECT_EQ(difference > 0, dtype == DType::kBf16) << name_of(dtype);
    EXPECT_LE(difference, tolerance_of(dtype));
    ThreadPool pool(1);
    const auto backend = make_backend(graph, sized_for(graph, native, 1, 1), pool);
    EXPECT_EQ(backend->rounding().arithmetic.empty(), dtype != DType::kBf16);
  }
}

TEST(ProbeOfRounding, TellsTheManualsOrderFromAnother) {
  EXPECT_EQ(probe_rounding(simulated()), "amx");
  EXPECT_THAT(probe_rounding(select_kernels()), ::testing::MatchesRegex("amx [0-9a-f]{16}"));
}

}  // namespace
}  // namespace isoline::backends::cpu
