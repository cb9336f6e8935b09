#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/token.h"

namespace isoline::text {

// A token that is recognised in the text as it stands, before any merging.
struct AddedToken {
  TokenId id;
  std::string content;
  bool special;
  bool normalized;   // Looked for after the text is normalized, rather than before.
  bool single_word;  // Not recognised inside a word.
  bool strip_left;   // Swallows the white space on that side.
  bool strip_right;
};

// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  void add(std::string_view spelling, const AddedToken& token);

  // Visits the tokens and the non-empty stretches between them, in order.
  void cut(std::string_view text, const std::function<void(TokenId)>& on_token,
           const std::function<void(std::string_view)>& on_text) const;

  // The longest token that the text starts with, or null; and its length.
  std::pair<const AddedToken*, size_t> longest_prefix(std::string_view text) const;
  // Whether the text starts with a token, or is itself the start of one.
  bool may_start(std::string_view text) const;

 private:
  struct TrieNode {
    std::map<char, size_t> children;
    std::optional<AddedToken> token;
  };

  std::vector<TrieNode> trie_{1};
};

}  // namespace isoline::text
