#include "text/tokenizer/added_tokens.h"

#include "text/unicode.h"

namespace isoline::text {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(last_character(before).code)) ||
         (!after.empty() && is_word_character(first_character(after).code));
}

}  // namespace

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token) {
  size_t node = 0;
  for (const char byte : spelling) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  if (node != 0) trie_[node].token = token;
}

std::pair<const AddedToken*, size_t> AddedTokenFinder::longest_prefix(std::string_view text) const {
  std::pair<const AddedToken*, size_t> longest{};
  const TrieNode* node = trie_.data();
  for (size_t i = 0; i < text.size(); ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token) longest = {&*node->token, i + 1};
  }
  return longest;
}

bool AddedTokenFinder::may_start(std::string_view text) const {
  const TrieNode* node = trie_.data();
  for (size_t i = 0; i < text.size() && !node->token; ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) return false;
    node = &trie_[child->second];
  }
  return true;
}

void AddedTokenFinder::cut(std::string_view text, const std::function<void(TokenId)>& on_token,
                           const std::function<void(std::string_view)>& on_text) const {
  size_t done = 0;
  for (size_t start = 0; start < text.size();) {
    const auto [token, length] = longest_prefix(text.substr(start));
    if (token == nullptr) {
      ++start;
      continue;
    }
    const size_t end = start + length;
    if (!token->single_word || !touches_word(text.substr(0, start), text.substr(end))) {
      std::string_view before = text.substr(done, start - std::min(start, done));
      while (token->strip_left && !before.empty() && is_white_space(last_character(before).code)) {
        before.remove_suffix(last_character(before).size);
      }
      if (!before.empty()) on_text(before);
      on_token(token->id);
      done = end;
      while (token->strip_right && done < text.size() &&
             is_white_space(first_character(text.substr(done)).code)) {
        done += first_character(text.substr(done)).size;
      }
    }
    start = end;
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace isoline::text
