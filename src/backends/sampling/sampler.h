#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "backends/interface/runner.h"

namespace isoline::backends {

// Chooses and scores tokens on the host, with the same result on every CPU. It keeps no state but
// working memory, so each thread needs its own.
class Sampler {
 public:
  explicit Sampler(const cpu::Kernels& kernels) : kernels_(&kernels) {}
  Sampler() : Sampler(cpu::select_kernels()) {}

  Sample sample(std::span<const float> logits, const SampleSpec& spec);

  // The parts of that, for finite logits.
  TokenId choose(std::span<const float> logits, const SampleSpec& spec);
  // The logits that `choose` draws from. Valid until the next call of either.
  std::span<const float> processed(std::span<const float> logits, const SampleSpec& spec);
  // `top` is as SampleSpec::logprobs.
  Logprobs score(std::span<const float> logits, TokenId token, int64_t top, bool as_logits = false);

 private:
  std::span<const float> adjust(std::span<const float> logits, const SampleSpec& spec);
  TokenId first_largest(std::span<const float> logits) const;
  double exponentiate(std::span<const float> logits, float max, float scale);
  float cutoff(std::span<const float> logits, const SampleSpec& spec, double total);
  TokenId draw(float cutoff, double uniform) const;

  const cpu::Kernels* kernels_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;  // Probabilities, scaled so that the largest is one.
  std::vector<float> candidates_;
};

}  // namespace isoline::backends
