#pragma once

#include <optional>

#include "engine/requests/request_state.h"
#include "engine/requests/sampling_rules.h"
#include "engine/requests/thinking_budget.h"
#include "loading/input/input_processor.h"
#include "text/detokenizer.h"
#include "text/grammar/matcher.h"
#include "text/stop_strings.h"

namespace isoline::engine {

// One request, from its prompt to its last token.
class Generation final : public RequestState {
 public:
  // The request must be valid, and have its seed and its max_tokens.
  Generation(Request request, const loading::InputProcessor& input_processor,
             size_t vocabulary_size, loading::LogprobsMode mode);

  SamplePlan plan(size_t position, bool is_hurried) const override;
  std::optional<Update> advance(backends::Sample sample) override;
  size_t room_for_drafts() const override;
  backends::SampleSpec plan_draft() const override;

 private:
  size_t generated() const { return sequence().tokens.size() - prompt_size_; }
  backends::SampleSpec next_spec() const;
  std::optional<Finish> follow_grammar(TokenId token);
  std::vector<TokenId> forbidden_tokens() const;
  grammar::Matcher::Mask allowed_tokens() const;
  bool is_end_token(TokenId token) const;
  std::optional<Finish> finish_after(TokenId token) const;
  void add_text(TokenId token, Update& update);

  const loading::InputProcessor& input_processor_;
  loading::SamplingParams params_;
  loading::LogprobsMode mode_;
  size_t prompt_size_;
  SamplingRules rules_;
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
