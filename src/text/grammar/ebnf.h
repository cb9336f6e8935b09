#pragma once

#include <string_view>

#include "text/grammar/builder.h"

namespace isoline::grammar {

// Adds a grammar written in GBNF (`root ::= ...`) or in Lark's notation (`start: ...`), and returns
// its root. Throws an InputError that gives the place of a fault.
RuleId add_ebnf(Builder& builder, std::string_view source);

}  // namespace isoline::grammar
