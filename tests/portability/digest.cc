// Prints a line for each instruction set that the CPU can run: its name, and digests of what the
// kernels, a tiny model and the sampler compute with it. They must be the same on every CPU.

#include <cstdio>

#include "backends/cpu/backend.h"
#include "engine/sampler.h"
#include "support/feed.h"
#include "support/kernel_calls.h"
#include "support/tiny_decoder.h"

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
  const std::vector<TokenId> tokens = random_tokens(3 * kChunk + 1, shape.vocabulary);
  ThreadPool pool(2);
  const auto backend = backends::cpu::make_backend(
      TinyDecoder::build(shape), {dtype, {kChunk, kChunk, blocks_for(tokens.size())}, kernels},
      pool);
  const Matrix logits = logits_of(*backend, tokens, kChunk);
  if (!kernels.all_finite(logits.values().data(), logits.values().size())) {
    fail("the logits are not finite, so their digest would prove nothing");
  }
  Digest digest;
  digest.add(logits.values());
  return digest.text(name_of(dtype));
}

std::string digest_sampler(const Kernels& kernels) {
  const FlushDenormals flush;
  const engine::SamplingParams params{
      .temperature = 0.8, .top_k = 200, .top_p = 0.9, .repetition_penalty = 1.1};
  engine::Sampler sampler(kernels);
  Numbers numbers(0);
  std::vector<TokenId> output;
  Digest digest;
  while (output.size() < 30) {
    const std::vector<float> logits = numbers.ordinary(601, 5);
    output.push_back(sampler.choose(logits, {.params = params, .output = output, .seed = 7}));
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
    line += digest_sampler(*kernels);
    std::puts(line.c_str());
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
