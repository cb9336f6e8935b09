#pragma once

#include <set>
#include <string>

#include "text/tokenizer/added_tokens.h"

namespace isoline::text {

// Keeps the special tokens that a user typed from being read as tokens, once a chat template has
// joined them to its own. It breaks each with a random mark, which the tokenizer removes only after
// it has looked for added tokens.
class Escaper {
 public:
  Escaper();

  void add(const AddedToken& special);

  // `keeps_markers` spares the markers of reasoning and tool calls, for text that a model wrote.
  std::string escape(std::string_view text, bool keeps_markers = false) const;
  bool is_escaped(std::string_view text) const { return text.find(mark_) != text.npos; }
  std::string unescape(std::string_view text) const;

 private:
  std::string mark_;
  AddedTokenFinder tokens_;
  // A template that puts a user's text between brackets could complete a token from these.
  AddedTokenFinder tails_;
  std::set<std::string, std::less<>> interiors_;
};

}  // namespace isoline::text
