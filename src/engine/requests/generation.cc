#include "engine/requests/generation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace isoline::engine {
namespace {

Finish refusal(std::string message) { return {Finish::Reason::kError, std::move(message), true}; }

Finish refusal_by_grammar(const InputError& error) {
  return refusal(fmt::format("the structured output {}", error.what()));
}

}  // namespace

Generation::Generation(Request request, const loading::InputProcessor& input_processor,
                       size_t vocabulary_size, loading::LogprobsMode mode)
    : RequestState({.tokens = std::move(request.prompt)}),
      input_processor_(input_processor),
      params_(std::move(request.params)),
      mode_(mode),
      prompt_size_(sequence().tokens.size()),
      rules_(params_, sequence().tokens, vocabulary_size),
      stop_tokens_(std::move(params_.stop_token_ids)),
      stop_strings_(params_.stop, params_.include_stop_str_in_output, params_.before_stops,
                    *params_.reasoning_markers) {
  if (!params_.prompt_logprobs) sequence().first_output = prompt_size_ - 1;
  const std::vector<TokenId>& end_tokens = input_processor.end_tokens();
  if (!params_.ignore_eos && !end_tokens.empty()) {
    end_of_sequence_ = end_tokens.front();
    stop_tokens_.insert(stop_tokens_.end(), end_tokens.begin(), end_tokens.end());
  }
  std::ranges::sort(stop_tokens_);
  if (input_processor.has_tokenizer() || !params_.stop.empty()) {
    detokenizer_.emplace(input_processor.tokenizer(),
                         params_.skip_special_tokens && !params_.grammar, sequence().tokens);
  }
  if (params_.thinking_token_budget)
    thinking_.emplace(params_, input_processor.tokenizer(), sequence().tokens);
  if (params_.grammar) {
    input_processor.token_trie();  // It is built here, and not on the engine's thread.
    matcher_ = std::make_unique<grammar::Matcher>(params_.grammar);
  }
}

RequestState::SamplePlan Generation::plan(size_t position, bool is_hurried) const {
  if (position + 1 < prompt_size_) {
    return {{.given = sequence().tokens[position + 1],
             .logprobs = params_.prompt_logprobs,
             .as_logits = mode_.as_logits}};
  }
  if (params_.prompt_only) return {{.wanted = backends::SampleSpec::Wanted::kNothing}};
  if (matcher_) matcher_->hurry(is_hurried);
  try {
    return {.spec = next_spec(), .goes_on = generated() + 1 < params_.max_tokens};
  } catch (const grammar::TooSlow&) {
    return {.spec{.wanted = backends::SampleSpec::Wanted::kRow}, .is_slow = true};
  } catch (const InputError& error) {
    return {{.wanted = backends::SampleSpec::Wanted::kNothing}, refusal_by_grammar(error)};
  }
}

backends::SampleSpec Generation::next_spec() const {
  const grammar::Matcher::Mask allowed = allowed_tokens();
  backends::SampleSpec spec = rules_.next(forbidden_tokens(), allowed);
  const std::optional<TokenId> forced = thinking_ ? thinking_->forced() : std::nullopt;
  if (forced && (!matcher_ || (allowed[*forced / 64] >> (*forced % 64) & 1U) != 0)) {
    spec.given = *forced;
  }
  spec.logprobs = params_.logprobs;
  spec.processed = mode_.processed && spec.given == backends::kNoToken;
  spec.as_logits = mode_.as_logits;
  return spec;
}

// The first token should not wait for a drafter to read the prompt.
size_t Generation::room_for_drafts() const {
  return generated() <= 1 ? 0 : std::max<size_t>(*params_.max_tokens - generated(), 1) - 1;
}

// It draws the random number that the real choice will, so the two agree as far as their
// distributions do. A grammar is left out, since its matcher cannot go back.
backends::SampleSpec Generation::plan_draft() const {
  SamplingRules rules = rules_;
  for (const TokenId draft : sequence().drafts) rules.push(draft);
  return rules.next();
}

std::vector<TokenId> Generation::forbidden_tokens() const {
  std::vector<TokenId> forbidden;
  if (generated() < params_.min_tokens) forbidden = stop_tokens_;
  const auto output = std::span(sequence().tokens).subspan(prompt_size_);
  for (const std::span<const TokenId> word : params_.bad_words) {
    const size_t stem = word.size() - 1;
    if (stem <= output.size() && std::ranges::equal(word.first(stem), output.last(stem))) {
      forbidden.push_back(word.back());
    }
  }
  return forbidden;
}

grammar::Matcher::Mask Generation::allowed_tokens() const {
  if (!matcher_) return {};
  grammar::Matcher::Mask mask = matcher_->allowed_tokens(input_processor_.token_trie());
  if (matcher_->can_end()) {
    for (const TokenId end : input_processor_.end_tokens())
      mask[end / 64] |= uint64_t{1} << (end % 64);
  }
  return mask;
}

bool Generation::is_end_token(TokenId token) const {
  return std::ranges::count(input_processor_.end_tokens(), token) > 0;
}

std::optional<Update> Generation::advance(backends::Sample sample) {
  if (++sequence().first_output < prompt_size_) {
    prompt_logprobs_.push_back(*std::move(sample.logprobs));
    return std::nullopt;
  }
  const TokenId token = sample.token;
  if (!params_.prompt_only) {
    if (std::optional<Finish> failure = follow_grammar(token)) return Update{.finish = failure};
  }
  Update update{.logprobs = std::move(sample.logprobs),
                .prompt_logprobs = std::exchange(prompt_logprobs_, {})};
  if (params_.prompt_only) {
    update.finish = Finish{Finish::Reason::kLength};
    return update;
  }
  update.token = token;
  sequence().tokens.push_back(token);
  rules_.push(token);
  if (thinking_) thinking_->push(token);
  update.finish = finish_after(token);
  add_text(token, update);
  return update;
}

// Finding the mask has already walked the token's bytes, so this is quick without a hurry.
std::optional<Finish> Generation::follow_grammar(TokenId token) {
  if (token == backends::kNoToken) {
    return refusal(
        "no token is left that the structured output, allowed_token_ids, bad_words and min_tokens "
        "all allow");
  }
  if (!matcher_ || is_end_token(token)) return std::nullopt;
  try {
    matcher_->hurry(false);
    if (!matcher_->advance(input_processor_.tokenizer().bytes_of(token)))
      reject("cannot go on from the token that was chosen");
    return std::nullopt;
  } catch (const InputError& error) {
    return refusal_by_grammar(error);
  }
}

std::optional<Finish> Generation::finish_after(TokenId token) const {
  if (token == end_of_sequence_) return Finish{Finish::Reason::kStop};
  if (std::ranges::binary_search(stop_tokens_, token)) return Finish{Finish::Reason::kStop, token};
  if (matcher_ && matcher_->can_end() && !matcher_->can_continue()) {
    return Finish{Finish::Reason::kStop};
  }
  if (generated() == params_.max_tokens) return Finish{Finish::Reason::kLength};
  return std::nullopt;
}

void Generation::add_text(TokenId token, Update& update) {
  if (!detokenizer_) return;
  const bool is_hidden =
      (std::ranges::binary_search(stop_tokens_, token) && !params_.include_stop_str_in_output) ||
      (matcher_ && is_end_token(token));
  std::string text = is_hidden ? "" : detokenizer_->push(token);
  if (update.finish) text += detokenizer_->finish();

  update.text = stop_strings_.push(text, generated() > params_.min_tokens);
  if (const auto& stop = stop_strings_.matched()) {
    update.finish = Finish{Finish::Reason::kStop, *stop};
  }
  if (update.finish) update.text += stop_strings_.finish();
}

}  // namespace isoline::engine
