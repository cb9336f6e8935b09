#pragma once

#include <optional>

#include "engine/loading/input_processor.h"
#include "engine/requests/request_state.h"
#include "engine/requests/thinking_budget.h"
#include "text/detokenizer.h"
#include "text/grammar/matcher.h"
#include "text/stop_strings.h"

namespace isoline::engine {

// One request, from its prompt to its last token.
class Generation final : public RequestState {
 public:
  // The request must be valid, and have its seed and its max_tokens.
  Generation(Request request, const InputProcessor& input_processor, LogprobsMode mode = {});

  SampleResult read(size_t position, std::span<const float> logits,
                    Sampler& sampler) const override;
  SampleResult read_slowly(std::span<const float> logits, Sampler& sampler) const override;
  std::optional<Update> advance(SampleResult result) override;
  size_t room_for_drafts() const override;
  std::optional<TokenId> guess(std::span<const float> logits, Sampler& sampler) const override;

 private:
  size_t generated() const { return sequence().tokens.size() - prompt_size_; }
  SampleResult try_to_sample(std::span<const float> logits, Sampler& sampler,
                             bool is_hurried) const;
  SampleResult sample(std::span<const float> logits, Sampler& sampler) const;
  std::vector<TokenId> forbidden_tokens() const;
  grammar::Matcher::Mask allowed_tokens() const;
  bool is_end_token(TokenId token) const;
  std::optional<Finish> finish_after(TokenId token) const;
  void add_text(TokenId token, Update& update);

  const InputProcessor& input_processor_;
  SamplingParams params_;
  LogprobsMode mode_;
  size_t prompt_size_;
  std::optional<TokenId> end_of_sequence_;
  // Sorted. They include the end tokens, unless those are ignored.
  std::vector<TokenId> stop_tokens_;
  std::optional<text::Detokenizer> detokenizer_;
  text::StopStrings stop_strings_;
  std::optional<ThinkingBudget> thinking_;
  std::vector<Logprobs> prompt_logprobs_;
  // A sequence's tokens are sampled one after another, so one thread at a time uses it.
  std::unique_ptr<grammar::Matcher> matcher_;
};

}  // namespace isoline::engine
