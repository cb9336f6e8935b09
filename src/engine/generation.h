#pragma once

#include <optional>

#include "engine/language.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace isoline::engine {

// One request, from its prompt to its last token.
class Generation {
 public:
  // The request must be valid, and have its seed and its max_tokens.
  Generation(Request request, const Language& language);

  Sequence& sequence() { return sequence_; }

  // What the logits at one position say.
  struct Reading {
    std::optional<TokenId> token;  // None if the logits are not finite.
    std::optional<Logprobs> logprobs;
  };

  // Changes nothing, so the positions of a step can be read in parallel.
  Reading read(size_t position, std::span<const float> logits, Sampler& sampler) const;

  // Takes the reading of the next position. Inside the prompt there is nothing to tell yet.
  std::optional<Update> advance(Reading reading);

 private:
  size_t generated() const { return sequence_.tokens.size() - prompt_size_; }
  std::optional<Finish> finish_after(TokenId token) const;
  void add_text(TokenId token, Update& update);

  SamplingParams params_;
  size_t prompt_size_;
  Sequence sequence_;
  std::optional<TokenId> end_of_sequence_;
  std::vector<TokenId>
      stop_tokens_;  // Sorted. They include the end tokens, unless those are ignored.
  std::optional<text::Detokenizer> detokenizer_;
  text::StopStrings stop_strings_;
  std::vector<Logprobs> prompt_logprobs_;
};

}  // namespace isoline::engine
