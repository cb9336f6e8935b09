#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/json_fields.h"
#include "base/token.h"

namespace isoline::text {

inline constexpr size_t kMaxVocabulary = size_t{1} << 22U;

// The "model" section of tokenizer.json.
class Bpe {
 public:
  explicit Bpe(const JsonFields& model);
  // ids_ points into tokens_.
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;
  ~Bpe() = default;

  // By id. An id that is not in use has an empty string.
  const std::vector<std::string>& tokens() const { return tokens_; }
  std::optional<TokenId> find(std::string_view token) const;

  // Appends the tokens of one word, in O(n log n).
  void encode(std::string_view word, std::vector<TokenId>& out) const;
  // A lower bound on how many that would be, in one quick pass.
  size_t least_tokens(std::string_view word) const;

 private:
  struct Merge {
    uint32_t rank;
    TokenId result;
  };

  void read_vocabulary(const JsonFields& vocabulary);
  void read_merges(const JsonFields& model);
  const Merge* merge_of(TokenId left, TokenId right) const;
  std::vector<TokenId> spell(std::string_view word) const;
  bool spell_as_bytes(std::string_view character, std::vector<TokenId>& out) const;

  std::vector<std::string> tokens_;
  std::unordered_map<std::string_view, TokenId> ids_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::vector<uint32_t> longest_;  // By the hash of a few bytes: the longest token they start.
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool whole_words_first_;
};

}  // namespace isoline::text
