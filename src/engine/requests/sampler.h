#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "engine/request.h"

namespace isoline::engine {

// All that a choice depends on, beside the logits.
struct SamplingContext {
  const SamplingParams& params;
  std::span<const TokenId> prompt;
  std::span<const TokenId> output;
  std::span<const TokenId> forbidden;
  uint64_t seed;
  std::span<const uint64_t> allowed;  // A bit for each token; empty for all.
};

// Chooses and scores tokens, with the same result on every CPU. It keeps no state but working
// memory, so each thread needs its own. The logits must be finite.
class Sampler {
 public:
  static constexpr TokenId kNoToken = -1;  // Chosen if every token is ruled out.

  explicit Sampler(const backends::cpu::Kernels& kernels) : kernels_(&kernels) {}

  bool accepts(std::span<const float> logits) const;
  TokenId choose(std::span<const float> logits, const SamplingContext& context);
  // The logits that `choose` draws from. Valid until the next call of either.
  std::span<const float> processed(std::span<const float> logits, const SamplingContext& context);
  // `top` is as SamplingParams::logprobs.
  Logprobs score(std::span<const float> logits, TokenId token, int64_t top, bool as_logits = false);

 private:
  std::span<const float> adjust(std::span<const float> logits, const SamplingContext& context);
  void penalize(const SamplingContext& context);
  TokenId first_largest(std::span<const float> logits) const;
  double exponentiate(std::span<const float> logits, float max, float scale);
  float cutoff(std::span<const float> logits, const SamplingParams& params, double total);
  TokenId draw(float cutoff, double uniform) const;

  const backends::cpu::Kernels* kernels_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;  // Probabilities, scaled so that the largest is one.
  std::vector<float> candidates_;
  std::vector<int32_t> counts_;
};

}  // namespace isoline::engine
