#pragma once

#include "base/json_fields.h"
#include "text/grammar/json_schema.h"

namespace isoline::grammar {

// Adds one of XGrammar's structural tags: free text in which marked stretches follow a schema. It
// has either `structures` and `triggers`, or a tree under `format`.
RuleId add_structural_tag(Builder& builder, const JsonFields& tag, const JsonStyle& style);

}  // namespace isoline::grammar
