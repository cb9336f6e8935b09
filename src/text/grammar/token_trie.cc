#include "text/grammar/token_trie.h"

#include <algorithm>

namespace isoline::grammar {

TokenTrie::TokenTrie(std::span<const std::string_view> spellings)
    : vocabulary_size(spellings.size()) {
  std::vector<std::pair<std::string_view, uint32_t>> tokens;
  for (uint32_t id = 0; id < spellings.size(); ++id) {
    if (!spellings[id].empty()) tokens.emplace_back(spellings[id], id);
  }
  std::ranges::sort(tokens);

  std::vector<size_t> path;
  const auto climb_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) {
      nodes[path.back()].after = static_cast<uint32_t>(nodes.size());
    }
  };
  std::string_view previous;
  for (const auto& [bytes, id] : tokens) {
    // Of two tokens with the same bytes, each gets a last node of its own.
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    climb_to(std::min(shared, bytes.size() - 1));
    while (path.size() < bytes.size()) {
      nodes.push_back({static_cast<uint32_t>(path.size()) & 0xFF'FFFFU,
                       static_cast<uint8_t>(bytes[path.size()]), 0,
                       static_cast<uint32_t>(vocabulary_size)});
      path.push_back(nodes.size() - 1);
    }
    nodes.back().token = id;
    longest_token = std::max(longest_token, bytes.size());
    previous = bytes;
  }
  climb_to(0);
}

}  // namespace isoline::grammar
