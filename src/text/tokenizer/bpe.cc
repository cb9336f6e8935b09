#include "text/tokenizer/bpe.h"

#include <fmt/core.h>

#include <cstring>
#include <queue>

#include "base/cancellation.h"
#include "base/json.h"
#include "text/tokenizer/byte_level.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

constexpr uint32_t kStartBytes = 4;
constexpr uint32_t kStartHashBits = 18;

uint32_t hash_of_start(std::string_view text) {
  uint32_t start = 0;
  std::memcpy(&start, text.data(), kStartBytes);
  return start * 0x9E37'79B1U >> (32 - kStartHashBits);
}

uint64_t pair_key(TokenId left, TokenId right) {
  return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
}

// A merge is written "a b" or ["a", "b"].
std::optional<std::pair<std::string_view, std::string_view>> halves_of(const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {{merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>()}};
  }
  if (!merge.is_string()) return std::nullopt;
  const std::string_view text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  if (space == std::string_view::npos) return std::nullopt;
  return {{text.substr(0, space), text.substr(space + 1)}};
}

}  // namespace

Bpe::Bpe(const JsonFields& model)
    : Vocabulary(model.require<JsonFields>("vocab")),
      longest_(size_t{1} << kStartHashBits, kStartBytes - 1),
      fuse_unknown_(model.get("fuse_unk", false)),
      byte_fallback_(model.get("byte_fallback", false)),
      whole_words_first_(model.get("ignore_merges", false)) {
  if (model.get("dropout", 0.0) != 0) model.reject("dropout", "is not supported");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.get<std::string>(key, "").empty()) model.reject(key, "is not supported");
  }
  for (size_t id = 0; id < tokens().size(); ++id) {
    const std::string_view token = tokens()[id];
    if (token.size() < kStartBytes) continue;
    uint32_t& longest = longest_[hash_of_start(token)];
    longest = std::max(longest, static_cast<uint32_t>(token.size()));
  }
  read_merges(model);
  if (const auto unknown = model.get<std::string>("unk_token")) {
    unknown_ = find(*unknown);
    // Byte-level vocabularies often name one that they neither hold nor need.
    const bool spells_every_byte =
        find(byte_fallback_ ? "<0x00>" : spell_bytes({"\0", 1})).has_value();
    if (!unknown_ && !spells_every_byte) model.reject("unk_token", "is not in the vocabulary");
  }
}

void Bpe::read_merges(const JsonFields& model) {
  const Json* merges = model.find("merges");
  if (merges == nullptr || !merges->is_array()) model.reject("merges", "must be an array");
  std::vector<Merge> ranked;
  for (uint32_t rank = 0; rank < merges->size(); ++rank) {
    const auto halves = halves_of((*merges)[rank]);
    if (!halves) model.reject(fmt::format("merges[{}]", rank), "is not a pair of tokens");
    const std::optional<TokenId> left = find(halves->first);
    const std::optional<TokenId> right = find(halves->second);
    const std::optional<TokenId> result = find(std::string(halves->first).append(halves->second));
    if (!left || !right || !result) {
      model.reject(fmt::format("merges[{}]", rank),
                   "involves a token that is not in the vocabulary");
    }
    ranked.push_back({pair_key(*left, *right), rank, *result});
  }
  merges_ = {ranked, [](const Merge& merge) { return merge.pair; }};
}

const Bpe::Merge* Bpe::merge_of(TokenId left, TokenId right) const {
  const uint64_t pair = pair_key(left, right);
  return merges_.find(pair, [&](const Merge& merge) { return merge.pair == pair; });
}

bool Bpe::spell_as_bytes(std::string_view character, std::vector<TokenId>& out) const {
  const size_t before = out.size();
  for (const char byte : character) {
    const auto id = find(fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)));
    if (!id) {
      out.resize(before);
      return false;
    }
    out.push_back(*id);
  }
  return true;
}

// One token for each character. With no token for the unknown, such characters are dropped.
std::vector<TokenId> Bpe::spell(std::string_view word) const {
  std::vector<TokenId> tokens;
  bool unknown_pending = false;
  const auto flush_unknown = [&] {
    if (std::exchange(unknown_pending, false) && unknown_) tokens.push_back(*unknown_);
  };
  while (!word.empty()) {
    throw_if_cancelled();
    const std::string_view character = word.substr(0, first_character(word).size);
    word.remove_prefix(character.size());
    if (const std::optional<TokenId> id = find(character)) {
      flush_unknown();
      tokens.push_back(*id);
    } else if (!byte_fallback_ || !spell_as_bytes(character, tokens)) {
      if (!fuse_unknown_) flush_unknown();
      unknown_pending = true;
    }
  }
  flush_unknown();
  return tokens;
}

// The fewest jumps across the word, if each may be as long as the longest token that could start.
size_t Bpe::least_tokens(std::string_view word) const {
  size_t count = 0;
  size_t covered = 0;  // By that many tokens, at best.
  size_t reach = 0;    // With one more.
  for (size_t at = 0; at + kStartBytes <= word.size(); ++at) {
    reach = std::max(reach, at + longest_[hash_of_start(word.substr(at))]);
    if (at < covered) continue;
    covered = reach;
    ++count;
  }
  return count;
}

void Bpe::encode(std::string_view word, std::vector<TokenId>& out) const {
  if (const std::optional<TokenId> whole = whole_words_first_ ? find(word) : std::nullopt) {
    out.push_back(*whole);
    return;
  }

  // The tokens form a linked list. A merge keeps its left token's place, and empties the right's.
  constexpr TokenId kMerged = -1;
  std::vector<TokenId> tokens = spell(word);
  const auto count = static_cast<uint32_t>(tokens.size());
  struct Links {
    uint32_t previous;
    uint32_t next;
  };
  std::vector<Links> links(count);
  for (uint32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  const auto merge_at = [&](uint32_t left) -> const Merge* {
    if (left >= count || tokens[left] == kMerged || links[left].next >= count) return nullptr;
    return merge_of(tokens[left], tokens[links[left].next]);
  };
  using Candidate = std::pair<uint32_t, uint32_t>;  // Rank, then place.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](uint32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };

  for (uint32_t i = 0; i < count; ++i) consider(i);
  while (!candidates.empty()) {
    throw_if_cancelled();
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // An earlier merge took a half.
    const uint32_t right = links[left].next;
    tokens[left] = merge->result;
    tokens[right] = kMerged;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    consider(links[left].previous);
    consider(left);
  }
  for (uint32_t i = 0; i < count; i = links[i].next) out.push_back(tokens[i]);
}

}  // namespace isoline::text
