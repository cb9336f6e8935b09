#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace isoline::grammar {

// A vocabulary as a tree of bytes, laid out in the order of a depth-first walk.
struct TokenTrie {
  struct Node {
    uint32_t depth : 24;  // Of its parent.
    uint32_t byte : 8;
    uint32_t after;  // The first node that is not below this one.
    uint32_t token;  // `vocabulary_size` where none ends.
  };

  // Tokens that spell nothing are left out.
  explicit TokenTrie(std::span<const std::string_view> spellings);

  // Most tokens are plain: a few whole characters, none of which JSON escapes. Where any such
  // character may follow any other, they need no walk.
  static constexpr size_t kMaxPlainLength = 16;

  std::vector<Node> nodes;
  std::vector<Node> unplain_nodes;  // A tree of only the other tokens.
  std::vector<std::vector<uint64_t>>
      plain_within;  // By length, a bit for each plain token up to it.
  // The tokens that can open a JSON array or end one of its items, with their ids.
  std::vector<std::pair<std::string, uint32_t>> punctuated;
  size_t vocabulary_size;
  size_t longest_token = 0;
};

}  // namespace isoline::grammar
