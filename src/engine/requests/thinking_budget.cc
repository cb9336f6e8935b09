#include "engine/requests/thinking_budget.h"

#include "text/detokenizer.h"

namespace isoline::engine {
namespace {

text::ReplyFormat format_after(std::span<const TokenId> prompt, const text::Tokenizer& tokenizer,
                               const text::ReasoningFormat& markers) {
  const bool is_open = text::ends_in_reasoning(text::decode(tokenizer, prompt, false), markers);
  return {.reasoning = is_open ? text::Reasoning::kOpen : text::Reasoning::kIfOpened,
          .markers = &markers};
}

}  // namespace

ThinkingBudget::ThinkingBudget(const loading::SamplingParams& params,
                               const text::Tokenizer& tokenizer, std::span<const TokenId> prompt)
    : tokenizer_(tokenizer),
      parser_(params.reply_format ? *params.reply_format
                                  : format_after(prompt, tokenizer, *params.reasoning_markers)),
      closing_(tokenizer.encode(params.reasoning_markers->close, false)),
      left_(*params.thinking_token_budget) {
  if (closing_.empty())
    reject("a thinking budget needs a tokenizer that can spell {}",
           params.reasoning_markers->close);
}

void ThinkingBudget::push(TokenId token) {
  closed_ = token == closing_[closed_] ? (closed_ + 1) % closing_.size() : 0;
  if (parser_.in_reasoning() && left_ > 0) --left_;
  std::vector<text::ReplyPart> parts;
  parser_.push(tokenizer_.bytes_of(token), parts);
}

std::optional<TokenId> ThinkingBudget::forced() const {
  const bool is_due = left_ == 0 && parser_.in_reasoning() && !parser_.in_call();
  return is_due ? std::optional(closing_[closed_]) : std::nullopt;
}

}  // namespace isoline::engine
