#include "engine/generation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace isoline::engine {

Generation::Generation(Request request, const Language& language)
    : params_(std::move(request.params)),
      prompt_size_(request.prompt.size()),
      sequence_{.tokens = std::move(request.prompt),
                .first_output = params_.prompt_logprobs ? 0 : prompt_size_ - 1},
      stop_tokens_(std::move(params_.stop_token_ids)),
      stop_strings_(params_.stop, params_.include_stop_str_in_output) {
  const std::vector<TokenId>& end_tokens = language.end_tokens();
  if (!params_.ignore_eos && !end_tokens.empty()) {
    end_of_sequence_ = end_tokens.front();
    stop_tokens_.insert(stop_tokens_.end(), end_tokens.begin(), end_tokens.end());
  }
  std::ranges::sort(stop_tokens_);
  if (language.has_tokenizer() || !params_.stop.empty()) {
    detokenizer_.emplace(language.tokenizer(), params_.skip_special_tokens, sequence_.tokens);
  }
}

Generation::Reading Generation::read(size_t position, std::span<const float> logits,
                                     Sampler& sampler) const {
  if (!sampler.accepts(logits)) return {};
  const std::span<const TokenId> tokens = sequence_.tokens;
  const bool in_prompt = position + 1 < prompt_size_;
  const std::span<const TokenId> stops = stop_tokens_;
  const TokenId token =
      in_prompt
          ? tokens[position + 1]
          : sampler.choose(logits,
                           {.params = params_,
                            .prompt = tokens.first(prompt_size_),
                            .output = tokens.subspan(prompt_size_),
                            .forbidden = generated() < params_.min_tokens ? stops : stops.first(0),
                            .seed = static_cast<uint64_t>(params_.seed.value_or(0))});
  const std::optional<int64_t> top = in_prompt ? params_.prompt_logprobs : params_.logprobs;
  return {token, top ? std::optional(sampler.score(logits, token, *top)) : std::nullopt};
}

std::optional<Update> Generation::advance(Reading reading) {
  const size_t position = sequence_.first_output++;
  if (!reading.token) {
    return Update{.finish = Finish{
                      Finish::Reason::kError,
                      fmt::format("the model's logits at position {} are not finite", position)}};
  }
  if (position + 1 < prompt_size_) {
    if (reading.logprobs) prompt_logprobs_.push_back(*std::move(reading.logprobs));
    return std::nullopt;
  }
  sequence_.tokens.push_back(*reading.token);
  Update update{.token = reading.token,
                .logprobs = std::move(reading.logprobs),
                .prompt_logprobs = std::exchange(prompt_logprobs_, {}),
                .finish = finish_after(*reading.token)};
  add_text(*reading.token, update);
  return update;
}

std::optional<Finish> Generation::finish_after(TokenId token) const {
  if (token == end_of_sequence_) return Finish{Finish::Reason::kStop};
  if (std::ranges::binary_search(stop_tokens_, token)) return Finish{Finish::Reason::kStop, token};
  if (generated() == params_.max_tokens) return Finish{Finish::Reason::kLength};
  return std::nullopt;
}

void Generation::add_text(TokenId token, Update& update) {
  if (!detokenizer_) return;
  const bool is_stop_token = update.finish && update.finish->reason == Finish::Reason::kStop;
  std::string text =
      is_stop_token && !params_.include_stop_str_in_output ? "" : detokenizer_->push(token);
  if (update.finish) text += detokenizer_->finish();

  update.text = generated() <= params_.min_tokens ? text : stop_strings_.push(text);
  if (const auto& stop = stop_strings_.matched()) {
    update.finish = Finish{Finish::Reason::kStop, *stop};
  }
  if (update.finish) update.text += stop_strings_.finish();
}

}  // namespace isoline::engine
