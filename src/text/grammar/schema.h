#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "text/grammar/budget.h"

namespace isoline::grammar {

// A set of JSON types.
enum Types : unsigned {
  kNull = 1U << 0U,
  kBoolean = 1U << 1U,
  kInteger = 1U << 2U,
  kFraction = 1U << 3U,  // With kInteger, any number.
  kString = 1U << 4U,
  kArray = 1U << 5U,
  kObject = 1U << 6U,
  kAnyType = (1U << 7U) - 1,
};

unsigned type_of(const Json& value);
size_t weight_of(const Json& value);  // The steps that it takes to compare it with another.

// A JSON value inside a schema, and where it is. References and unions bring one value up many
// times, so every look at it is charged to the budget.
struct Place {
  const Json* json;
  std::string path;  // Such as "#/properties/age".
  const Json* root;  // What references resolve against.
  Budget* budget;

  std::optional<Place> find(const std::string& key) const;
  Place member(const std::string& key, const Json& value) const;
  // These refuse a value of another type.
  std::vector<Place> items() const;
  std::vector<std::pair<std::string, Place>> members() const;
  const std::string& string() const;

  [[noreturn]] void reject(std::string_view problem) const;
};

// All that one value must satisfy: schema objects, with their `$ref` and `allOf` followed.
class Schema {
 public:
  // To enforce one, a keyword that is not supported is refused as its object is added.
  enum class Use : uint8_t { kEnforce, kDescribe };

  explicit Schema(Use use = Use::kEnforce) : use_(use) {}

  void add(const Place& place, Budget& budget);

  const std::vector<Place>& parts() const { return parts_; }
  // Every part's value for a keyword.
  std::vector<Place> all(const std::string& keyword) const;

  unsigned types() const;
  // The values that `const` and `enum` leave, if there is either.
  std::optional<std::vector<const Json*>> literals(Budget& budget) const;

  // An `anyOf` or `oneOf` of which no branch has been taken yet.
  std::optional<Place> open_union() const;
  Schema with_branch(const Place& options, size_t index, Budget& budget) const;
  // The other branches of each `oneOf`, which the value must not match.
  void add_rivals(const Place& options, size_t index);
  const std::vector<Place>& rivals() const { return rivals_; }

  std::vector<std::string> property_names() const;  // In order, and those only required too.
  std::set<std::string> required_names() const;
  Schema property(const std::string& name, Budget& budget) const;
  // For a key that no part names, and that matches this pattern alone, or none.
  Schema unnamed_property(const std::string* pattern, Budget& budget) const;
  size_t prefix_size() const;
  Schema item(size_t index, Budget& budget) const;

  // Equal for schemas that come to the same objects, by whatever references and branches.
  using Identity = std::set<const Json*>;
  const Identity& identity() const { return identity_; }

 private:
  Use use_;
  std::vector<Place> parts_;
  std::vector<Place> rivals_;
  std::set<const Json*> added_;
  Identity identity_;  // The parts that say something themselves, and the unions that are open.
  bool impossible_ = false;
};

}  // namespace isoline::grammar
