#pragma once

#include <span>
#include <string>

#include "text/tokenizer.h"

namespace isoline::text {

// Turns tokens into text as they come. What it returns is always whole, valid UTF-8.
class Detokenizer {
 public:
  // The tokens to come continue `context`, which decides whether a leading space is real.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special, std::span<const TokenId> context = {});

  std::string push(TokenId token);
  // Gives up on an unfinished character, if there is one.
  std::string finish();

 private:
  std::string_view visible_bytes(TokenId token) const;

  const Tokenizer* tokenizer_;
  bool skip_special_;
  bool at_start_;
  std::string pending_;
};

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens, bool skip_special);

}  // namespace isoline::text
