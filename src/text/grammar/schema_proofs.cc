#include "text/grammar/schema_proofs.h"

#include <algorithm>

#include "base/json.h"

namespace isoline::grammar {
namespace {

constexpr size_t kMaxDepth = 8;

// The union of types(branch) over every way of settling the schema's unions.
template <typename Function>
unsigned over_branches(const Schema& schema, Budget& budget, const Function& types,
                       size_t depth = 0) {
  const std::optional<Place> options = schema.open_union();
  if (!options || depth == kMaxDepth) return types(schema);
  unsigned all = 0;
  for (size_t i = 0; i < options->json->size(); ++i) {
    all |= over_branches(schema.with_branch(*options, i, budget), budget, types, depth + 1);
  }
  return all;
}

bool never_matches(const Schema& written, const Schema& rival, Budget& budget, size_t depth) {
  const unsigned common = possible_types(written, budget) & possible_types(rival, budget);
  if (common == 0) return true;
  const auto ours = written.literals(budget);
  if (const auto theirs = rival.literals(budget); ours && theirs) {
    for (const Json* value : *ours) budget.spend(weight_of(*value) * theirs->size());
    // Equal objects may list their keys in different orders.
    const auto may_equal = [](const Json* a, const Json* b) {
      return *a == *b || (a->is_structured() && b->is_structured());
    };
    return std::ranges::find_first_of(*ours, *theirs, may_equal) == ours->end();
  }
  if (common != kObject || ours || depth == kMaxDepth) return false;

  const std::vector<std::string> names = written.property_names();
  const bool closed = !invites_other_keys(written) && !written.open_union();
  std::set<std::string> present = written.required_names();
  for (const std::string& name : rival.required_names()) {
    budget.spend(1 + names.size() / 8 * (1 + name.size() / 64));
    if (closed && std::ranges::count(names, name) == 0) return true;
    present.insert(name);
  }
  return !written.open_union() && std::ranges::any_of(present, [&](const std::string& name) {
    return never_matches(written.property(name, budget), rival.property(name, budget), budget,
                         depth + 1);
  });
}

// Whether each branch has constants of its own: for the whole value, or else for the property
// `tag`.
bool differ_in_constants(const std::vector<Schema>& branches, const std::string* tag,
                         Budget& budget) {
  std::set<Json> seen;
  return std::ranges::all_of(branches, [&](const Schema& branch) {
    if (tag != nullptr && !branch.required_names().contains(*tag)) return false;
    const auto values =
        tag != nullptr ? branch.property(*tag, budget).literals(budget) : branch.literals(budget);
    return values && std::ranges::all_of(*values, [&](const Json* value) {
             return !value->is_structured() && seen.insert(*value).second;
           });
  });
}

}  // namespace

unsigned possible_types(const Schema& schema, Budget& budget) {
  return over_branches(schema, budget, [&](const Schema& branch) {
    const auto values = branch.literals(budget);
    if (!values) return branch.types();
    unsigned types = 0;
    for (const Json* value : *values) types |= type_of(*value);
    return types & branch.types();
  });
}

unsigned possible_property_types(const Schema& schema, const std::string& name, Budget& budget) {
  const unsigned named = over_branches(schema, budget, [&](const Schema& branch) {
    const Schema value = branch.property(name, budget);
    return value.identity().empty() ? 0 : possible_types(value, budget);
  });
  return named != 0 ? named : kAnyType;
}

std::set<std::string> key_patterns(const Schema& schema) {
  std::set<std::string> patterns;
  for (const Place& listed : schema.all("patternProperties")) {
    for (const auto& [pattern, place] : listed.members()) patterns.insert(pattern);
  }
  return patterns;
}

bool invites_other_keys(const Schema& schema) {
  const auto is_open = [](const Place& additional) { return *additional.json != false; };
  const std::vector<Place> additional = schema.all("additionalProperties");
  if (!key_patterns(schema).empty()) return true;
  return additional.empty() ? schema.all("properties").empty()
                            : std::ranges::all_of(additional, is_open);
}

bool needs_proof_by_pairs(const Schema& schema, const Place& options, Budget& budget) {
  if (std::ranges::count(schema.all("oneOf"), options.json, &Place::json) == 0) return false;
  std::vector<Schema> branches;
  unsigned types = 0;
  for (const Place& option : options.items()) {
    branches.emplace_back().add(option, budget);
    types |= branches.back().types();
  }
  if (differ_in_constants(branches, nullptr, budget)) return false;
  return (types & schema.types()) != kObject ||
         std::ranges::none_of(branches.front().required_names(), [&](const std::string& tag) {
           return differ_in_constants(branches, &tag, budget);
         });
}

void check_no_rival_matches(const Schema& schema, Budget& budget) {
  for (const Place& place : schema.rivals()) {
    Schema rival;
    rival.add(place, budget);
    if (never_matches(schema, rival, budget, 0)) continue;
    place.reject(
        "may match the same value as another branch; oneOf needs branches that differ in "
        "type, constants or required properties, and anyOf does not");
  }
}

}  // namespace isoline::grammar
