#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/json_fields.h"

namespace isoline::text::jinja {

inline constexpr size_t kMaxStringBytes = size_t{128} << 20U;
inline constexpr size_t kMaxListItems = size_t{1} << 22U;
inline constexpr size_t kMaxValueDepth = 256;
inline constexpr size_t kMaxHandledBytes = size_t{4} << 30U;

class Value;
class Dict;
struct Arguments;

using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

// The one thing that a template can assign to.
struct Namespace {
  std::shared_ptr<Dict> members;
};

// What filters such as select return. As in Python, it is true even if empty, and is used up.
struct Generator {
  std::shared_ptr<List> rest;
};

struct None {};

struct Undefined {
  std::string reason;  // The message to give if it is used as if it were defined.
};

// A Python object. All but Namespace and Generator are immutable, so copies share.
class Value {
 public:
  // Python types that behave almost like a plain string or list. A view, such as a range or a
  // dict's items, cannot be printed.
  enum class Flavor : uint8_t { kPlain, kMarkup, kTuple, kView };

  // NOLINTBEGIN(google-explicit-constructor): these stand for Python's literals.
  Value(Undefined value = {"a value is undefined"});
  Value(None value) : data_(value) {}
  Value(bool value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(size_t value) : data_(static_cast<int64_t>(value)) {}
  Value(double value) : data_(value) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(std::string text, Flavor flavor = Flavor::kPlain);
  Value(List items, Flavor flavor = Flavor::kPlain);
  Value(Dict dict);
  Value(Namespace space) : data_(std::move(space)) {}
  Value(Function function);
  // NOLINTEND(google-explicit-constructor)

  static Value from_json(const Json& json);
  static Value generator(List items);
  static Value method(Value (*function)(const Value&, const Arguments&), const Value& self);

  // The contents if they are a T, else null.
  template <typename T>
  const T* as() const {
    if constexpr (std::is_trivial_v<T> || std::is_same_v<T, Namespace> ||
                  std::is_same_v<T, Generator>) {
      return std::get_if<T>(&data_);
    } else {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
      return shared != nullptr ? shared->get() : nullptr;
    }
  }
  template <typename T>
  bool is() const {
    return as<T>() != nullptr;
  }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }
  Flavor flavor() const { return flavor_; }

  // These fail, as Python would, on a value of another type.
  const std::string& string() const;
  int64_t integer() const;
  double number() const;
  size_t length() const;
  List items() const;  // What a loop over the value visits.

  bool truthy() const;
  std::string_view type_name() const;
  // Fails with "expected WANTED", or with the reason if the value is undefined.
  [[noreturn]] void unexpected(std::string_view wanted) const;

 private:
  void nest(const Value& member);

  std::variant<None, bool, int64_t, double, Namespace, Generator, std::shared_ptr<const Undefined>,
               std::shared_ptr<const std::string>, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, std::shared_ptr<const Function>>
      data_;
  Flavor flavor_ = Flavor::kPlain;
  size_t depth_ = 0;
};

bool operator==(const Value& a, const Value& b);
// Fails on values that Python cannot order.
bool operator<(const Value& a, const Value& b);

// Keeps the order of insertion.
class Dict {
 public:
  const Value* find(const Value& key) const;
  void set(const Value& key, Value value);
  const std::vector<std::pair<Value, Value>>& entries() const { return entries_; }
  List pairs() const;

 private:
  std::vector<std::pair<Value, Value>> entries_;
  std::map<std::string, size_t> index_;
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string, Value>> named;

  const Value* find(size_t position, std::string_view name = {}) const;
  const Value& require(size_t position, std::string_view name) const;
  Value get(size_t position, std::string_view name, const Value& fallback) const;
  // Fails if there are more arguments than `names`, or one with another name.
  void allow(std::initializer_list<std::string_view> names) const;
};

// One step can handle a value of any size, and values that share their parts can stand for more
// than any memory holds. While this lives, its thread fails once it has made, read or compared
// kMaxHandledBytes of values.
struct HandlingLimit {
  HandlingLimit();
  HandlingLimit(const HandlingLimit&) = delete;
  HandlingLimit& operator=(const HandlingLimit&) = delete;
  ~HandlingLimit();
};

// Fails before a string of this size is made.
void check_string_size(size_t bytes);

}  // namespace isoline::text::jinja
