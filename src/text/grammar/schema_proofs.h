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

// What an object is held to beyond its schema.
struct ExtraKeys {
  std::set<std::string> required;
  std::set<std::string> forbidden;
};

// A `oneOf` is enforced as a plain choice, so the values written for one branch must provably fail
// the others. An object may be made to, by a tag that it need not have or by leaving out a key.
// Throws an InputError if there is no proof.
ExtraKeys rule_out_rivals(const Schema& schema, Budget& budget);

}  // namespace isoline::grammar
