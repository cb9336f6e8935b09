#pragma once

#include <string_view>
#include <vector>

#include "text/grammar/scanner.h"

namespace isoline::grammar {

// A regular expression, with its flags applied.
struct Expression {
  enum class Kind : uint8_t {
    kCharacter,
    kStart,
    kEnd,
    kSequence,
    kChoice,
    kRepeat,
    kLookahead,
    kLookbehind,  // It holds no other lookaround, and no kEnd.
  };

  Kind kind;
  CharSet characters;
  std::vector<Expression> parts;
  Bounds bounds;
  bool is_negated = false;  // Of a lookaround.
};

// Throws an InputError that gives the place.
Expression parse_regex(std::string_view pattern, Budget& budget);

}  // namespace isoline::grammar
