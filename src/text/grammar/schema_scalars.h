#pragma once

#include "text/grammar/automaton.h"
#include "text/grammar/scanner.h"
#include "text/grammar/schema.h"

// What a schema's keywords allow of strings, numbers and counts.
namespace isoline::grammar {

// From keywords such as minItems and maxItems, where `what` is "Items".
Bounds bounds_of(const Schema& schema, const std::string& what);

// Leaves the length aside, which is bounds_of(schema, "Length").
Automaton strings_of(const Schema& schema, Budget& budget);
// The same, whatever their `format`, of which only the common forms are known.
Automaton strings_by_pattern(const Schema& schema, Budget& budget);
Automaton numbers_of(const Schema& schema, Budget& budget);

// Equal for schemas that say the same of strings and numbers.
std::string scalar_keywords(const Schema& schema);

// The values of `const` and `enum` that the other keywords allow too. None without either.
std::optional<std::vector<const Json*>> valid_literals(const Schema& schema, Budget& budget);

}  // namespace isoline::grammar
