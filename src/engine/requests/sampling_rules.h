#pragma once

#include <span>
#include <unordered_map>

#include "backends/interface/runner.h"
#include "loading/input/sampling_params.h"

namespace isoline::engine {

// Follows one sequence's tokens, and says how its next one is to be drawn.
class SamplingRules {
 public:
  SamplingRules(const loading::SamplingParams& params, std::span<const TokenId> prompt,
                size_t vocabulary_size);

  void push(TokenId token);
  // `mask` has a bit for each token that a grammar allows, or is empty.
  backends::SampleSpec next(std::span<const TokenId> forbidden = {},
                            std::span<const uint64_t> mask = {}) const;

 private:
  backends::LogitEdit& edit_of(TokenId token);

  backends::SampleSpec spec_;
  std::unordered_map<TokenId, size_t> edit_places_;
  bool has_penalties_;
  size_t mask_words_;
  uint64_t seed_;
  size_t generated_ = 0;
};

}  // namespace isoline::engine
