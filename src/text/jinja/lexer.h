#pragma once

#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace isoline::text::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,     // Between tags, with white space control applied.
    kSymbol,   // An operator, a bracket, or one of {{ }} {% %}.
    kName,     // Keywords too.
    kLiteral,  // A string or a number.
    kEnd,
  };

  Kind kind;
  std::string text;
  Value value;  // Of a literal.
  size_t line;
};

// The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

// Throws an InputError that gives the line.
[[noreturn]] void fail_at(size_t line, std::string_view problem);

}  // namespace isoline::text::jinja
