#pragma once

#include <optional>
#include <span>

#include "loading/input/sampling_params.h"
#include "text/tokenizer.h"

namespace isoline::engine {

// Ends a reply's reasoning once it has spent its tokens, by choosing those of the closing marker in
// the model's stead. It lets a tool call that the reasoning has begun finish first.
class ThinkingBudget {
 public:
  ThinkingBudget(const loading::SamplingParams& params, const text::Tokenizer& tokenizer,
                 std::span<const TokenId> prompt);

  void push(TokenId token);
  // None while the model may choose.
  std::optional<TokenId> forced() const;

 private:
  const text::Tokenizer& tokenizer_;
  text::ReplyParser parser_;
  std::vector<TokenId> closing_;
  size_t left_;
  size_t closed_ = 0;  // How many of the closing tokens have just come.
};

}  // namespace isoline::engine
