#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "base/token.h"
#include "text/reply_parser.h"

namespace isoline::grammar {
struct Grammar;
}

namespace isoline::loading {

inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;

// vLLM's parameters, with vLLM's meanings.
struct SamplingParams {
  double temperature = 1;
  int64_t top_k = 0;  // 0 or -1 for all.
  double top_p = 1;   // 0 is greedy.
  double min_p = 0;
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::map<TokenId, float> logit_bias;
  std::vector<TokenId> allowed_token_ids;  // Empty for all.
  std::optional<int64_t> seed;

  std::optional<size_t> max_tokens;  // Else as many as the context has room for.
  size_t min_tokens = 0;
  std::vector<std::string> stop;
  text::Reasoning before_stops = text::Reasoning::kNone;  // In which those do not match.
  const text::ReasoningFormat* reasoning_markers = &text::kThinkTags;
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;

  // How many of the likeliest tokens to report beside the chosen one; -1 for all.
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  bool prompt_only = false;  // Nothing is generated.

  std::vector<std::vector<TokenId>> bad_words;  // None is empty, and none may appear in the output.
  std::shared_ptr<const grammar::Grammar> grammar;

  std::optional<size_t> thinking_token_budget;
  // Where a chat's reply reasons, for that budget. Without it, the prompt's own markers tell.
  std::optional<text::ReplyFormat> reply_format;

  // Overrides the fields that generation_config.json and a request have in common.
  void read_distribution(const JsonFields& fields);

  // Throws an InputError that names the field.
  void validate(size_t vocabulary_size, int64_t max_logprobs) const;
};

// Throws an InputError that names the field.
void check_token_ids(const std::vector<TokenId>& ids, size_t vocabulary_size, const char* field);

}  // namespace isoline::loading
