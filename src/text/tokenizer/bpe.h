#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace isoline::text {

// Byte-pair encoding.
class Bpe final : public Vocabulary {
 public:
  explicit Bpe(const JsonFields& model);

  // In O(n log n).
  void encode(std::string_view word, std::vector<TokenId>& out) const override;
  size_t least_tokens(std::string_view word) const override;

 private:
  struct Merge {
    uint64_t pair;
    uint32_t rank;
    TokenId result;
  };

  void read_merges(const JsonFields& model);
  const Merge* merge_of(TokenId left, TokenId right) const;
  std::vector<TokenId> spell(std::string_view word) const;
  bool spell_as_bytes(std::string_view character, std::vector<TokenId>& out) const;

  FixedHashTable<Merge> merges_;
  std::vector<uint32_t> longest_;  // By the hash of a few bytes: the longest token they start.
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool whole_words_first_;
};

}  // namespace isoline::text
