#include "loading/input/sampling_params.h"

#include <utility>

#include "base/error.h"

namespace isoline::loading {
namespace {

template <typename T>
void require(bool holds, const char* field, std::string_view rule, T value) {
  if (!holds) throw InputError(fmt::format("{} must be {}, not {}", field, rule, value), field);
}

void require_between(double value, double low, double high, const char* field) {
  require(value >= low && value <= high, field, fmt::format("between {} and {}", low, high), value);
}

void check_logprobs(std::optional<int64_t> count, size_t vocabulary_size, int64_t limit,
                    const char* field) {
  if (!count) return;
  require(*count >= -1, field, "at least 0, or -1 for all", *count);
  const int64_t wanted = *count == -1 ? static_cast<int64_t>(vocabulary_size) : *count;
  require(limit == -1 || wanted <= limit, field, fmt::format("at most {} (--max-logprobs)", limit),
          wanted);
}

}  // namespace

void SamplingParams::read_distribution(const JsonFields& fields) {
  temperature = fields.get("temperature", temperature);
  top_k = fields.get("top_k", top_k);
  top_p = fields.get("top_p", top_p);
  min_p = fields.get("min_p", min_p);
  repetition_penalty = fields.get("repetition_penalty", repetition_penalty);
  presence_penalty = fields.get("presence_penalty", presence_penalty);
  frequency_penalty = fields.get("frequency_penalty", frequency_penalty);
}

void SamplingParams::validate(size_t vocabulary_size, int64_t max_logprobs) const {
  require_between(temperature, 0, 1e6, "temperature");
  require(top_k >= -1, "top_k", "at least 1, or 0 or -1 for all", top_k);
  require_between(top_p, 0, 1, "top_p");
  require_between(min_p, 0, 1, "min_p");
  require_between(repetition_penalty, 1e-6, 1e6, "repetition_penalty");
  require_between(presence_penalty, -2, 2, "presence_penalty");
  require_between(frequency_penalty, -2, 2, "frequency_penalty");
  if (max_tokens && !prompt_only) {
    require(*max_tokens >= 1, "max_tokens", "at least 1", *max_tokens);
    require(min_tokens <= *max_tokens, "min_tokens",
            fmt::format("at most max_tokens ({})", *max_tokens), min_tokens);
  }

  require(stop.size() <= kMaxStopStrings, "stop",
          fmt::format("at most {} strings", kMaxStopStrings), stop.size());
  for (const std::string& text : stop) {
    require(!text.empty() && text.size() <= kMaxStopStringBytes, "stop",
            fmt::format("1 to {} bytes long", kMaxStopStringBytes), text.size());
  }
  check_token_ids(stop_token_ids, vocabulary_size, "stop_token_ids");
  check_token_ids(allowed_token_ids, vocabulary_size, "allowed_token_ids");
  for (const std::vector<TokenId>& word : bad_words)
    check_token_ids(word, vocabulary_size, "bad_words");
  for (const auto& [token, bias] : logit_bias) {
    check_token_ids({token}, vocabulary_size, "logit_bias");
  }
  check_logprobs(logprobs, vocabulary_size, max_logprobs, "logprobs");
  check_logprobs(prompt_logprobs, vocabulary_size, max_logprobs, "prompt_logprobs");
}

void check_token_ids(const std::vector<TokenId>& ids, size_t vocabulary_size, const char* field) {
  for (const TokenId id : ids) {
    if (id >= 0 && std::cmp_less(id, vocabulary_size)) continue;
    throw InputError(
        fmt::format("{} holds token id {}, which is out of the vocabulary of {} tokens", field, id,
                    vocabulary_size),
        field);
  }
}

}  // namespace isoline::loading
