// The part of Matcher that enforces `uniqueItems`.

#include <set>

#include "text/grammar/matcher.h"

namespace isoline::grammar {

// Returns false, and leaves `position` unusable, if the bytes cannot follow it.
bool Matcher::move_on(Position& position, std::string_view bytes) {
  budget_.spend(2 + position.unique.depth() * (1 + position.unique.item().size() / 256));
  for (const char byte : bytes) {
    position.set = step(position.set, static_cast<uint8_t>(byte));
    if (position.set == kDead || !position.unique.read(byte)) return false;
    if (sets_[position.set].opens_unique_array) position.unique.open_array(byte == '{');
    if (position.unique.depth() > kMaxNesting) return false;
  }
  return true;
}

// A comma after the last value of an enum, say, would leave the text no way to go on.
bool Matcher::can_avoid_repeat(const Position& start) {
  if (!start.unique.may_repeat()) return true;
  std::set<std::pair<SetId, std::string>> seen;
  for (std::vector<Position> pending{start}; !pending.empty();) {
    const Position from = std::move(pending.back());
    pending.pop_back();
    budget_.spend(4);
    for (int byte = UINT8_MAX; byte >= 0; --byte) {
      if (step(from.set, static_cast<uint8_t>(byte)) == kDead) continue;
      Position next = from;
      if (!move_on(next, std::string(1, static_cast<char>(byte)))) continue;
      if (!next.unique.may_repeat()) return true;
      if (seen.emplace(next.set, next.unique.item()).second) pending.push_back(std::move(next));
    }
  }
  return false;
}

void Matcher::forbid_repeats(const TokenTrie& trie, Mask& mask) {
  const auto forbid = [&](uint32_t token) { mask[token / 64] &= ~(uint64_t{1} << (token % 64)); };
  for (const auto& [bytes, token] : trie.punctuated) {
    if ((mask[token / 64] >> (token % 64) & 1U) == 0) continue;
    if (!unique_.in_array() && bytes.find_first_of("[{") == bytes.npos) continue;
    Position position{current_, unique_};
    if (!move_on(position, bytes) || !can_avoid_repeat(position)) forbid(token);
  }
  if (!unique_.may_repeat()) return;

  // Any other token is at fault only as long as it spells an earlier item.
  std::vector<Position> path{{current_, unique_}};
  for (size_t i = 0; i < trie.nodes.size();) {
    const TokenTrie::Node node = trie.nodes[i];
    path.resize(node.depth + 1);
    if (step(path.back().set, static_cast<uint8_t>(node.byte)) == kDead) {
      i = node.after;
      continue;
    }
    Position next = path.back();
    if (!move_on(next, std::string(1, static_cast<char>(node.byte))) || !can_avoid_repeat(next)) {
      for (; i < node.after; ++i) forbid(trie.nodes[i].token);
    } else if (next.unique.may_repeat()) {
      path.push_back(std::move(next));
      ++i;
    } else {
      i = node.after;
    }
  }
}

}  // namespace isoline::grammar
