#pragma once

#include <optional>

#include "text/grammar/builder.h"

namespace isoline::grammar {

// Writes texts as JSON strings, with their quotes and escapes.
class JsonStrings {
 public:
  explicit JsonStrings(Builder& builder) : builder_(builder) {}

  RuleId quoted(const Automaton& texts, Bounds length = {});

 private:
  RuleId spell(const CharSet& set);

  Builder& builder_;
  std::map<CharSet, RuleId> spellings_;
  std::optional<RuleId> unicode_escape_;
};

// A regular expression whose whole matches all have this JSON Schema format. None for an
// annotation.
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace isoline::grammar
