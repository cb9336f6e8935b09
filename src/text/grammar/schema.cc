#include "text/grammar/schema.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/strings.h"
#include "text/grammar/regex.h"

namespace isoline::grammar {
namespace {

constexpr size_t kMaxShownPath = 300;

constexpr std::array kUnsupported{
    "not",          "if",           "dependentRequired", "dependentSchemas",
    "dependencies", "contains",     "unevaluatedItems",  "unevaluatedProperties",
    "$dynamicRef",  "$recursiveRef"};

// Undoes the escapes of a URI, and then those of a JSON pointer.
std::string unescape(std::string_view segment) {
  return replace_all(replace_all(percent_decode(segment), "~1", "/"), "~0", "~");
}

bool has_own_base(const Json& schema) {
  const auto id = schema.find("$id");
  return id != schema.end() && id->is_string() &&
         !id->get_ref<const std::string&>().starts_with('#');
}

bool only_points_elsewhere(const Json& schema) {
  static const std::set<std::string_view> kNeutral{"$ref",  "allOf",       "anyOf",   "oneOf",
                                                   "title", "description", "default", "examples"};
  return schema.is_object() &&
         std::ranges::all_of(schema.get_ref<const Json::object_t&>(),
                             [](const auto& member) { return kNeutral.contains(member.first); });
}

// The second is how zod-to-json-schema says "any value" to OpenAI.
bool allows_anything(const Json& schema) {
  return schema == true || schema == Json::object() ||
         schema == Json{{"$ref", "#/definitions/OpenAiAnyType"}};
}

Place resolve(const Place& reference, Budget& budget) {
  const std::string& target = reference.string();
  if (target != "#" && !target.starts_with("#/")) {
    reference.reject("must point into this schema, as \"#/$defs/name\" does");
  }
  const Json* at = reference.root;
  const Json* root = reference.root;
  for (std::string_view rest = std::string_view(target).substr(1); !rest.empty();) {
    const size_t end = std::min(rest.find('/', 1), rest.size());
    const std::string key = unescape(rest.substr(1, end - 1));
    rest.remove_prefix(end);
    budget.spend(1 + at->size() / 8 * (1 + key.size() / 64));
    if (has_own_base(*at)) root = at;
    const size_t index = parse_number<size_t>(key).value_or(SIZE_MAX);
    if (at->is_array() ? index >= at->size() : !at->contains(key)) {
      reference.reject("points to nothing");
    }
    at = at->is_array() ? &(*at)[index] : &(*at)[key];
  }
  return {at, target.substr(0, kMaxShownPath), root, &budget};
}

unsigned type_named(const Place& name) {
  static const std::map<std::string, unsigned> kTypes{
      {"null", kNull},       {"boolean", kBoolean},
      {"integer", kInteger}, {"number", kInteger | kFraction},
      {"string", kString},   {"array", kArray},
      {"object", kObject}};
  const auto found = kTypes.find(name.string());
  if (found == kTypes.end()) name.reject("is not a type");
  return found->second;
}

// Older drafts spell `prefixItems` as a list of `items`, and then `items` as `additionalItems`.
std::pair<std::optional<Place>, std::optional<Place>> prefix_and_rest(const Place& part) {
  std::optional<Place> items = part.find("items");
  if (items && items->json->is_array()) return {items, part.find("additionalItems")};
  return {part.find("prefixItems"), items};
}

}  // namespace

unsigned type_of(const Json& value) {
  if (value.is_number()) {
    return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  }
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  if (value.is_string()) return kString;
  return value.is_null() ? kNull : kBoolean;
}

size_t weight_of(const Json& value) {
  if (value.is_string()) return 1 + value.get_ref<const std::string&>().size() / 32;
  size_t weight = 1;
  if (value.is_array()) {
    for (const Json& item : value) weight += weight_of(item);
  } else if (value.is_object()) {
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>())
      weight += key.size() / 32 + weight_of(member);
  }
  return weight;
}

std::optional<Place> Place::find(const std::string& key) const {
  budget->spend(1 + json->size() / 16 * (1 + key.size() / 64));
  const auto found = json->find(key);
  return found != json->end() ? std::optional(member(key, *found)) : std::nullopt;
}

Place Place::member(const std::string& key, const Json& value) const {
  budget->spend(4 + (path.size() + key.size()) / 8);
  return {&value, (path + "/" + key.substr(0, kMaxShownPath)).substr(0, kMaxShownPath), root,
          budget};
}

std::vector<Place> Place::items() const {
  if (!json->is_array()) reject("must be a list");
  std::vector<Place> places;
  for (const Json& item : *json) places.push_back(member(std::to_string(places.size()), item));
  return places;
}

std::vector<std::pair<std::string, Place>> Place::members() const {
  if (!json->is_object()) reject("must be an object");
  std::vector<std::pair<std::string, Place>> places;
  for (const auto& [key, value] : json->items()) places.emplace_back(key, member(key, value));
  return places;
}

const std::string& Place::string() const {
  if (!json->is_string()) reject("must be a string");
  budget->spend(json->get_ref<const std::string&>().size() / 8);
  return json->get_ref<const std::string&>();
}

void Place::reject(std::string_view problem) const {
  throw InputError(fmt::format("has {}, which {}", path, problem), path);
}

void Schema::add(const Place& place, Budget& budget) {
  constexpr size_t kStepsPerPart = 32;
  for (std::vector<Place> pending{place}; !pending.empty();) {
    Place part = std::move(pending.back());
    pending.pop_back();
    const Json& json = *part.json;
    if (!json.is_object() && !json.is_boolean()) part.reject("must be a schema");
    budget.spend(kStepsPerPart + 4 * json.size());
    if (json == true || !added_.insert(&json).second) continue;
    if (!only_points_elsewhere(json)) identity_.insert(&json);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      if (const auto options = part.find(keyword)) identity_.insert(options->json);
    }
    const auto negated = json.find("not");
    if (json == false || (negated != json.end() && allows_anything(*negated))) {
      impossible_ = true;
      continue;
    }
    for (const char* keyword : kUnsupported) {
      const std::optional<Place> found = part.find(keyword);
      if (found && use_ == Use::kEnforce) found->reject("is not supported");
    }
    if (has_own_base(json)) part.root = &json;
    if (const auto all_of = part.find("allOf")) {
      const std::vector<Place> items = all_of->items();
      pending.insert(pending.end(), items.rbegin(), items.rend());
    }
    if (const auto reference = part.find("$ref")) pending.push_back(resolve(*reference, budget));
    parts_.push_back(std::move(part));
  }
}

std::vector<Place> Schema::all(const std::string& keyword) const {
  std::vector<Place> values;
  for (const Place& part : parts_) {
    if (std::optional<Place> value = part.find(keyword)) values.push_back(*std::move(value));
  }
  return values;
}

unsigned Schema::types() const {
  unsigned common = impossible_ ? 0U : kAnyType;
  for (const Place& type : all("type")) {
    unsigned listed = 0;
    for (const Place& name : type.json->is_array() ? type.items() : std::vector{type}) {
      listed |= type_named(name);
    }
    common &= listed;
  }
  return common;
}

std::optional<std::vector<const Json*>> Schema::literals(Budget& budget) const {
  std::optional<std::vector<const Json*>> common;
  const auto keep_only = [&](const std::vector<Place>& listed) {
    std::vector<const Json*> kept;
    for (const Place& value : listed) {
      budget.spend(weight_of(*value.json) * (4 + (common ? common->size() : 0)));
      const auto is_same = [&](const Json* other) { return *other == *value.json; };
      if (!common || std::ranges::any_of(*common, is_same)) kept.push_back(value.json);
    }
    common = std::move(kept);
  };
  for (const Place& value : all("const")) keep_only({value});
  for (const Place& values : all("enum")) keep_only(values.items());
  return common;
}

std::optional<Place> Schema::open_union() const {
  for (const char* keyword : {"anyOf", "oneOf"}) {
    for (const Place& options : all(keyword)) {
      if (!options.json->is_array()) options.reject("must be a list");
      if (identity_.contains(options.json)) return options;
    }
  }
  return std::nullopt;
}

Schema Schema::with_branch(const Place& options, size_t index, Budget& budget) const {
  budget.spend(8 * (added_.size() + rivals_.size()));
  Schema narrowed = *this;
  narrowed.identity_.erase(options.json);
  narrowed.add(options.member(std::to_string(index), (*options.json)[index]), budget);
  return narrowed;
}

void Schema::add_rivals(const Place& options, size_t index) {
  for (Place& rival : options.items()) {
    if (rival.json != &(*options.json)[index]) rivals_.push_back(std::move(rival));
  }
}

std::vector<std::string> Schema::property_names() const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const Place& properties : all("properties")) {
    for (const auto& [name, place] : properties.members()) {
      if (seen.insert(name).second) names.push_back(name);
    }
  }
  std::ranges::set_difference(required_names(), seen, std::back_inserter(names));
  return names;
}

std::set<std::string> Schema::required_names() const {
  std::set<std::string> names;
  for (const Place& required : all("required")) {
    for (const Place& name : required.items()) names.insert(name.string());
  }
  return names;
}

Schema Schema::property(const std::string& name, Budget& budget) const {
  Schema value(use_);
  for (const Place& part : parts_) {
    std::vector<Place> matching;
    if (const auto properties = part.find("properties")) {
      if (const auto own = properties->find(name)) matching.push_back(*own);
    }
    if (const auto patterns = part.find("patternProperties")) {
      for (const auto& [pattern, place] : patterns->members()) {
        budget.spend(name.size() / 8);
        if (compile_regex(pattern, Match::kAnywhere, budget).accepts(name))
          matching.push_back(place);
      }
    }
    const std::optional<Place> additional = part.find("additionalProperties");
    if (matching.empty() && additional) matching.push_back(*additional);
    for (const Place& place : matching) value.add(place, budget);
  }
  return value;
}

Schema Schema::unnamed_property(const std::string* pattern, Budget& budget) const {
  Schema value(use_);
  for (const Place& part : parts_) {
    const std::optional<Place> patterns = part.find("patternProperties");
    std::optional<Place> place =
        patterns && pattern != nullptr ? patterns->find(*pattern) : std::nullopt;
    if (!place) place = part.find("additionalProperties");
    if (place) value.add(*place, budget);
  }
  return value;
}

size_t Schema::prefix_size() const {
  size_t size = 0;
  for (const Place& part : parts_) {
    if (const auto prefix = prefix_and_rest(part).first)
      size = std::max(size, prefix->items().size());
  }
  return size;
}

Schema Schema::item(size_t index, Budget& budget) const {
  Schema value(use_);
  for (const Place& part : parts_) {
    budget.spend(8);
    const auto [prefix, rest] = prefix_and_rest(part);
    if (prefix && prefix->json->is_array() && index < prefix->json->size()) {
      value.add(prefix->member(std::to_string(index), (*prefix->json)[index]), budget);
    } else if (rest) {
      value.add(*rest, budget);
    }
  }
  return value;
}

}  // namespace isoline::grammar
