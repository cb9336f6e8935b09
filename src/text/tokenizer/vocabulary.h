#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fields.h"
#include "base/token.h"
#include "text/tokenizer/fixed_hash_table.h"
#include "text/tokenizer/packed_strings.h"

namespace isoline::text {

inline constexpr size_t kMaxVocabulary = size_t{1} << 22U;

// The "model" section of tokenizer.json: the tokens, and how a word is cut into them.
class Vocabulary {
 public:
  static std::unique_ptr<const Vocabulary> read(const JsonFields& model);

  virtual ~Vocabulary() = default;

  // By id. An id that is not in use has an empty string.
  const PackedStrings& tokens() const { return tokens_; }
  std::optional<TokenId> find(std::string_view token) const;

  // Appends the tokens of one word.
  virtual void encode(std::string_view word, std::vector<TokenId>& out) const = 0;
  // A lower bound on how many that would be, in one quick pass.
  virtual size_t least_tokens(std::string_view /*word*/) const { return 0; }

 protected:
  explicit Vocabulary(const std::vector<std::string_view>& tokens);
  // From an object of ids.
  explicit Vocabulary(const JsonFields& ids);

  size_t longest_token() const { return longest_token_; }  // In bytes.

 private:
  PackedStrings tokens_;
  FixedHashTable<TokenId> ids_;
  size_t longest_token_ = 0;
};

std::unique_ptr<const Vocabulary> read_word_piece(const JsonFields& model);
std::unique_ptr<const Vocabulary> read_unigram(const JsonFields& model);

}  // namespace isoline::text
