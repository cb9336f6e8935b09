#pragma once

#include <cstdint>
#include <span>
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

  std::vector<Node> nodes;
  size_t vocabulary_size;
  size_t longest_token = 0;
};

}  // namespace isoline::grammar
