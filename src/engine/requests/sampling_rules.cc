#include "engine/requests/sampling_rules.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/random.h"

namespace isoline::engine {

SamplingRules::SamplingRules(const loading::SamplingParams& params, std::span<const TokenId> prompt,
                             size_t vocabulary_size)
    : spec_{.repetition_penalty = static_cast<float>(params.repetition_penalty),
            .presence_penalty = static_cast<float>(params.presence_penalty),
            .frequency_penalty = static_cast<float>(params.frequency_penalty),
            .temperature = params.top_p == 0 ? 0 : params.temperature,
            .top_k = params.top_k,
            .top_p = params.top_p == 0 ? 1 : params.top_p,
            .min_p = params.min_p},
      has_penalties_(params.repetition_penalty != 1 || params.presence_penalty != 0 ||
                     params.frequency_penalty != 0),
      mask_words_(ceil_div(vocabulary_size, 64)),
      seed_(static_cast<uint64_t>(params.seed.value_or(0))) {
  for (const auto& [token, bias] : params.logit_bias) edit_of(token).bias = bias;
  if (params.repetition_penalty != 1) {
    for (const TokenId token : prompt) edit_of(token).count = 0;
  }
  if (!params.allowed_token_ids.empty()) spec_.allowed.resize(mask_words_);
  for (const TokenId token : params.allowed_token_ids) {
    spec_.allowed[token / 64] |= uint64_t{1} << (token % 64);
  }
}

void SamplingRules::push(TokenId token) {
  ++generated_;
  if (!has_penalties_) return;
  backends::LogitEdit& edit = edit_of(token);
  edit.count = std::max(edit.count, 0) + 1;
}

backends::SampleSpec SamplingRules::next(std::span<const TokenId> forbidden,
                                         std::span<const uint64_t> mask) const {
  backends::SampleSpec spec = spec_;
  spec.uniform = RandomStream(seed_).uniform(generated_);
  if (!forbidden.empty() || !mask.empty()) spec.allowed.resize(mask_words_, ~uint64_t{0});
  for (size_t i = 0; i < std::min(mask.size(), mask_words_); ++i) spec.allowed[i] &= mask[i];
  for (const TokenId token : forbidden) spec.allowed[token / 64] &= ~(uint64_t{1} << (token % 64));
  return spec;
}

backends::LogitEdit& SamplingRules::edit_of(TokenId token) {
  const auto [entry, is_new] = edit_places_.try_emplace(token, spec_.edits.size());
  if (is_new) spec_.edits.push_back({token});
  return spec_.edits[entry->second];
}

}  // namespace isoline::engine
