#include "text/grammar/token_trie.h"

#include <algorithm>

#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::grammar {

namespace {

using Tokens = std::vector<std::pair<std::string_view, uint32_t>>;

bool is_plain(std::string_view bytes) {
  const auto needs_escape = [](unsigned char byte) {
    return byte < ' ' || byte == '"' || byte == '\\';
  };
  return std::ranges::none_of(bytes, needs_escape) && text::is_valid_utf8(bytes) &&
         text::count_characters(bytes) <= TokenTrie::kMaxPlainLength;
}

bool is_punctuated(std::string_view bytes) {
  const auto ends_number = [](char digit, char next) {
    return digit >= '0' && digit <= '9' && is_ascii_space(next);
  };
  return bytes.find_first_of("\",[]{}") != bytes.npos ||
         std::ranges::adjacent_find(bytes, ends_number) != bytes.end();
}

// The tokens must be sorted.
std::vector<TokenTrie::Node> tree_of(const Tokens& tokens, size_t vocabulary_size) {
  std::vector<TokenTrie::Node> nodes;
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
    previous = bytes;
  }
  climb_to(0);
  return nodes;
}

}  // namespace

TokenTrie::TokenTrie(std::span<const std::string_view> spellings)
    : plain_within(kMaxPlainLength + 1, std::vector<uint64_t>(spellings.size() / 64 + 1)),
      vocabulary_size(spellings.size()) {
  Tokens tokens;
  for (uint32_t id = 0; id < spellings.size(); ++id) {
    if (!spellings[id].empty()) tokens.emplace_back(spellings[id], id);
    longest_token = std::max(longest_token, spellings[id].size());
  }
  std::ranges::sort(tokens);
  nodes = tree_of(tokens, vocabulary_size);

  Tokens others;
  for (const auto& [bytes, id] : tokens) {
    if (is_punctuated(bytes)) punctuated.emplace_back(bytes, id);
    if (!is_plain(bytes)) {
      others.emplace_back(bytes, id);
      continue;
    }
    for (size_t length = text::count_characters(bytes); length <= kMaxPlainLength; ++length) {
      plain_within[length][id / 64] |= uint64_t{1} << (id % 64);
    }
  }
  unplain_nodes = tree_of(others, vocabulary_size);
}

}  // namespace isoline::grammar
