#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace isoline::text {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special,
                         std::span<const TokenId> context)
    : tokenizer_(&tokenizer),
      skip_special_(skip_special),
      at_start_(
          std::ranges::all_of(context, [&](TokenId id) { return visible_bytes(id).empty(); })) {}

std::string Detokenizer::push(TokenId token) {
  const std::string_view bytes = visible_bytes(token);
  if (!bytes.empty() && std::exchange(at_start_, false)) {
    pending_ += tokenizer_->opening_bytes_of(token);
  } else {
    pending_ += bytes;
  }
  const size_t ready = pending_.size() - incomplete_suffix(pending_);
  std::string text = repair_utf8(std::string_view(pending_).substr(0, ready));
  pending_.erase(0, ready);
  return text;
}

std::string Detokenizer::finish() { return repair_utf8(std::exchange(pending_, {})); }

std::string_view Detokenizer::visible_bytes(TokenId token) const {
  return skip_special_ && tokenizer_->is_special(token) ? "" : tokenizer_->bytes_of(token);
}

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens, bool skip_special) {
  Detokenizer detokenizer(tokenizer, skip_special);
  std::string text;
  for (const TokenId token : tokens) text += detokenizer.push(token);
  return text + detokenizer.finish();
}

}  // namespace isoline::text
