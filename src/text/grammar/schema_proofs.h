#pragma once

#include "text/grammar/schema.h"

// What can be shown of a schema's values without listing them.
namespace isoline::grammar {

// Its `type`, narrowed by its constants and the branches of its unions.
unsigned possible_types(const Schema& schema, Budget& budget);
unsigned possible_property_types(const Schema& schema, const std::string& name, Budget& budget);

std::set<std::string> key_patterns(const Schema& schema);
// Whether objects are written with keys that the schema does not name.
bool invites_other_keys(const Schema& schema);

// Whether this union is a `oneOf` whose branches are not told apart at a glance, by their constants
// or by those of one required property.
bool needs_proof_by_pairs(const Schema& schema, const Place& options, Budget& budget);

// A `oneOf` is enforced as a plain choice, so the values written for one branch must provably fail
// the others: by their type, their constants, or a required property. Throws an InputError if not.
void check_no_rival_matches(const Schema& schema, Budget& budget);

}  // namespace isoline::grammar
