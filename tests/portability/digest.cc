// Prints a line for each instruction set that the CPU can run: its name, and digests of what the
// kernels, tiny models and the sampler compute with it. They must be the same on every CPU.

#include <cstdio>

#include "backends/cpu/backend.h"
#include "backends/sampling/sampler.h"
#include "engine/requests/sampling_rules.h"
#include "graph/quantize.h"
#include "support/cpu_capacity.h"
#include "support/feed.h"
#include "support/formats.h"
#include "support/kernel_calls.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"
#include "support/tiny_tower.h"

namespace isoline::test {
namespace {

class Digest {
 public:
  void add(float value) { state_ = RandomStream(state_).bits(bits_of(value)); }
  void add(std::span<const float> values) {
    for (const float value : values) add(value);
  }
  std::string text(std::string_view name) const { return fmt::format(" {}={:016x}", name, state_); }

 private:
  uint64_t state_ = 0;
};

std::string digest_kernels(const Kernels& kernels) {
  std::map<std::string, Digest> digests;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    for (const auto& [name, values] : exercise(kernels, seed)) digests[name].add(values);
  }
  std::string text;
  for (const auto& [name, digest] : digests) text += digest.text(name);
  return text;
}

std::string digest_finite(std::string_view name, const Matrix& logits, const Kernels& kernels) {
  if (!kernels.all_finite(logits.values().data(), logits.values().size())) {
    fail("the logits are not finite, so their digest would prove nothing");
  }
  Digest digest;
  digest.add(logits.values());
  return digest.text(name);
}

std::string digest_logits(std::string_view name, const graph::Graph& graph,
                          const backends::cpu::Options& unsized, size_t length, size_t chunk) {
  const backends::cpu::Options options = sized_for(graph, unsized, length, chunk);
  ThreadPool pool(2);
  const Matrix logits = logits_of(*backends::cpu::make_backend(graph, options, pool),
                                  random_tokens(length, graph.vocabulary_size()), chunk,
                                  options.capacity.state_blocks);
  return digest_finite(name, logits, options.kernels);
}

// As small as it can be, for an emulated CPU without fused multiply-add is very slow. The sequence
// is long enough for attention to merge two segments, and its last step is a single token.
std::string digest_model(const Kernels& kernels, DType dtype) {
  constexpr size_t kChunk = 90;
  const Shape shape{.vocabulary = 23,
                    .hidden = 9,
                    .intermediate = 11,
                    .layers = 1,
                    .heads = 2,
                    .kv_heads = 1,
                    .head_size = 6,
                    .biases = true,
                    .qk_norm = true,
                    .window = 20,
                    .stored = dtype};
  return digest_logits(name_of(dtype), TinyDecoder::build(shape), {dtype, {}, kernels},
                       3 * kChunk + 1, kChunk);
}

std::string digest_hybrid_moe(const Kernels& kernels, DType dtype) {
  const Shape shape{.vocabulary = 23,
                    .hidden = 9,
                    .intermediate = 5,
                    .heads = 2,
                    .head_size = 6,
                    .gated_attention = true,
                    .turned = 2,
                    .norm_offset = 1,
                    .moe = {.experts = 3, .width = 5, .shared = true},
                    .delta = {0b01, 1, 2, 3, 5}};
  return digest_logits(fmt::format("hybrid_{}", name_of(dtype)), TinyDecoder::build(shape),
                       {dtype, {}, kernels}, 8, 7);
}

// Names start with "subnormal" where those of FP8 or float16 cannot be kept out.
std::string digest_quantized_models(const Kernels& kernels) {
  using checkpoint::Granularity;
  const graph::Graph plain = with_cache_scales(TinyDecoder::build({.vocabulary = 23,
                                                                   .hidden = 35,
                                                                   .intermediate = 11,
                                                                   .layers = 1,
                                                                   .heads = 2,
                                                                   .head_size = 6}));
  const auto digest = [&](std::string_view name, const graph::Graph& graph, DType dtype,
                          std::optional<DType> cache = {}, std::optional<size_t> bits = {}) {
    return digest_logits(name, graph, {dtype, {}, kernels, cache, bits}, 8, 7);
  };
  const auto made = [&](Code code, Granularity granularity) {
    return graph::quantize(plain, {{code, granularity}, true});
  };
  const auto stored = [&](size_t first) { return with_formats(plain, kFormats, first); };
  return digest("int8", made(Code::kUint8, Granularity::kRotated), DType::kBf16) +
         digest("int4", made(Code::kUint4, Granularity::kRotated), DType::kF32) +
         digest("subnormal_fp8", made(Code::kE4m3, Granularity::kChannel), DType::kBf16) +
         digest("mixed_integers", stored(1), DType::kBf16, DType::kE5m2, 16) +
         digest("subnormal_mixed_floats", stored(7), DType::kF32, DType::kE4m3) +
         digest("gguf", stored(14), DType::kF16) +
         digest("int8_cache", plain, DType::kBf16, DType::kInt8) +
         digest("subnormal_cache", plain, DType::kBf16, DType::kE4m3);
}

// The second step has a row of the base model beside an adapted row, which goes on in a copied
// block.
std::string digest_adapter(const Kernels& kernels, DType dtype) {
  const graph::Graph graph = TinyDecoder::build({.vocabulary = 23,
                                                 .hidden = 9,
                                                 .intermediate = 11,
                                                 .layers = 1,
                                                 .heads = 2,
                                                 .head_size = 6,
                                                 .qk_norm = true});
  ThreadPool pool(2);
  const auto backend = backends::cpu::make_backend(graph, {dtype, {7, 7, 2}, kernels}, pool);
  const auto adapter = backend->load(
      random_adapter(graph, {.rank = 3, .gains = true, .biases = true, .weights = true}));
  const std::vector<TokenId> tokens = random_tokens(7, graph.vocabulary_size());
  const std::array<backends::BlockId, 2> blocks{0, 1};
  std::array<backends::Step, 2> steps;
  steps[0].add(tokens, 0, {&blocks[0], 1}, tokens.size(), adapter.get());
  steps[1].copies = {{0, 1}};
  steps[1].add({&tokens[0], 1}, 0, {&blocks[0], 1}, 1);
  steps[1].add({&tokens[1], 1}, 5, {&blocks[1], 1}, 1, adapter.get());
  Matrix logits;
  for (const backends::Step& step : steps) {
    const MatrixView rows = backend->run(step, {});
    for (size_t row = 0; row < rows.rows; ++row) logits.append(rows.row(row));
  }
  return digest_finite(fmt::format("adapter_{}", name_of(dtype)), logits, kernels);
}

std::string digest_tower(const Kernels& kernels, DType dtype) {
  const graph::Graph tower = tiny_tower(6);
  ThreadPool pool(2);
  const auto backend = backends::cpu::make_backend(
      tower, {dtype, backends::PatchStep::capacity_for(tower, 2), kernels}, pool);
  return digest_finite(fmt::format("tower_{}", name_of(dtype)), features_of(*backend, tower, 1, 2),
                       kernels);
}

std::string digest_sampler(const Kernels& kernels) {
  const FlushDenormals flush;
  const loading::SamplingParams params{
      .temperature = 0.8, .top_k = 200, .top_p = 0.9, .repetition_penalty = 1.1, .seed = 7};
  backends::Sampler sampler(kernels);
  engine::SamplingRules rules(params, {}, 0);
  Numbers numbers(0);
  std::vector<TokenId> output;
  Digest digest;
  while (output.size() < 30) {
    const std::vector<float> logits = numbers.ordinary(601, 5);
    output.push_back(sampler.choose(logits, rules.next()));
    rules.push(output.back());
    digest.add(static_cast<float>(output.back()));
    digest.add(sampler.score(logits, output.back(), 0).chosen.logprob);
  }
  return digest.text("sampler");
}

}  // namespace
}  // namespace isoline::test

int main() try {
  using namespace isoline::test;
  for (const Kernels* kernels : isoline::backends::cpu::supported_kernels()) {
    std::string line = kernels->name + digest_kernels(*kernels);
    for (const isoline::DType dtype : kDTypes) line += digest_model(*kernels, dtype);
    for (const auto dtype : {isoline::DType::kF32, isoline::DType::kBf16}) {
      line += digest_adapter(*kernels, dtype) + digest_hybrid_moe(*kernels, dtype) +
              digest_tower(*kernels, dtype);
    }
    line += digest_quantized_models(*kernels) + digest_sampler(*kernels);
    std::puts(line.c_str());
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
