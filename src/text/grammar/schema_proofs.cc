#include "text/grammar/schema_proofs.h"

#include <algorithm>

#include "base/json.h"
#include "text/grammar/schema_scalars.h"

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

bool never_matches(const Schema& written, const Schema& rival, Budget& budget, size_t depth,
                   ExtraKeys* extra = nullptr);

bool numbers_are_below(const Schema& low, const Schema& high) {
  for (const std::string most : {"maximum", "exclusiveMaximum"}) {
    for (const std::string least : {"minimum", "exclusiveMinimum"}) {
      const bool may_touch = most != "maximum" || least != "minimum";
      for (const Place& top : low.all(most)) {
        for (const Place& bottom : high.all(least)) {
          if (top.json->is_number() && bottom.json->is_number() &&
              (*top.json < *bottom.json || (may_touch && *top.json == *bottom.json))) {
            return true;
          }
        }
      }
    }
  }
  return false;
}

bool sizes_differ(const Schema& a, const Schema& b, const std::string& what) {
  return bounds_of(a, what).most < bounds_of(b, what).least ||
         bounds_of(b, what).most < bounds_of(a, what).least;
}

bool strings_differ(const Schema& written, const Schema& rival, Budget& budget) {
  return sizes_differ(written, rival, "Length") ||
         !intersect(strings_of(written, budget), strings_by_pattern(rival, budget), budget)
              .accepts_any();
}

bool arrays_differ(const Schema& written, const Schema& rival, Budget& budget, size_t depth) {
  const bool has_item = bounds_of(written, "Items").least + bounds_of(rival, "Items").least > 0;
  return sizes_differ(written, rival, "Items") ||
         (has_item && never_matches(written.item(0, budget), rival.item(0, budget), budget, depth));
}

bool objects_differ(const Schema& written, const Schema& rival, Budget& budget, size_t depth,
                    ExtraKeys* extra) {
  const std::vector<std::string> names = written.property_names();
  const std::set<std::string> required = written.required_names();
  const bool closed = !invites_other_keys(written);
  std::set<std::string> present = required;
  for (const std::string& name : rival.required_names()) {
    budget.spend(1 + names.size() / 8 * (1 + name.size() / 64));
    if (closed && std::ranges::count(names, name) == 0) return true;
    present.insert(name);
  }
  const auto differs = [&](const std::string& name) {
    return never_matches(written.property(name, budget), rival.property(name, budget), budget,
                         depth);
  };
  if (std::ranges::any_of(present, differs)) return true;
  if (extra == nullptr) return false;

  for (const std::string& name : names) {
    if (extra->forbidden.contains(name) || !written.property(name, budget).literals(budget) ||
        !differs(name)) {
      continue;
    }
    extra->required.insert(name);
    return true;
  }
  for (const std::string& name : rival.required_names()) {
    if (required.contains(name) || extra->required.contains(name)) continue;
    extra->forbidden.insert(name);
    return true;
  }
  return false;
}

bool never_matches(const Schema& written, const Schema& rival, Budget& budget, size_t depth,
                   ExtraKeys* extra) {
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
  if (++depth > kMaxDepth) return false;

  for (const Schema* side : {&rival, &written}) {
    const std::optional<Place> options = side->open_union();
    for (size_t i = 0; options && i < options->json->size(); ++i) {
      const Schema branch = side->with_branch(*options, i, budget);
      if (!never_matches(side == &rival ? written : branch, side == &rival ? branch : rival, budget,
                         depth, extra)) {
        return false;
      }
    }
    if (options) return true;
  }
  const auto has = [&](unsigned types) { return (common & types) != 0; };
  return !has(kNull | kBoolean) &&
         (!has(kInteger | kFraction) || numbers_are_below(written, rival) ||
          numbers_are_below(rival, written)) &&
         (!has(kString) || strings_differ(written, rival, budget)) &&
         (!has(kArray) || (!ours && arrays_differ(written, rival, budget, depth))) &&
         (!has(kObject) || (!ours && objects_differ(written, rival, budget, depth, extra)));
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

ExtraKeys rule_out_rivals(const Schema& schema, Budget& budget) {
  ExtraKeys extra;
  for (const Place& place : schema.rivals()) {
    Schema rival;
    rival.add(place, budget);
    if (never_matches(schema, rival, budget, 0, &extra)) continue;
    place.reject(
        "may match the same value as another branch; oneOf needs branches that differ in "
        "type, range, constants or required properties, and anyOf does not");
  }
  return extra;
}

}  // namespace isoline::grammar
