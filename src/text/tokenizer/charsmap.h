#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fields.h"

namespace isoline::text {

// SentencePiece's precompiled normalizer: a double-array trie of texts, and what replaces each.
class Charsmap {
 public:
  explicit Charsmap(const JsonFields& step);

  std::string operator()(std::string_view text) const;

 private:
  std::optional<std::string_view> replacement_of(std::string_view text) const;

  std::vector<uint32_t> units_;
  std::string replacements_;  // Each ends in a zero byte.
};

}  // namespace isoline::text
