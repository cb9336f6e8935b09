#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/python_strings.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

using Method = Value (*)(const Value& self, const Arguments& arguments);
using Methods = std::map<std::string, Method>;

constexpr int64_t kNoLimit = -1;

std::optional<std::string_view> optional_string(const Value* value) {
  if (value == nullptr || value->is<None>()) return std::nullopt;
  return value->string();
}

const Value& only_argument(const Arguments& arguments) {
  arguments.allow({"value"});
  return arguments.require(0, "value");
}

Value list_of(const std::vector<std::string_view>& parts) {
  return List(parts.begin(), parts.end());
}

template <Side kSide>
Value strip_method(const Value& self, const Arguments& arguments) {
  arguments.allow({"chars"});
  return {std::string(strip(self.string(), kSide, optional_string(arguments.find(0, "chars")))),
          self.flavor()};
}

template <Side kSide>
Value split_method(const Value& self, const Arguments& arguments) {
  arguments.allow({"sep", "maxsplit"});
  return list_of(split(self.string(), optional_string(arguments.find(0, "sep")),
                       arguments.get(1, "maxsplit", kNoLimit).integer(), kSide));
}

template <Side kSide>
bool has_affix(const std::string& text, const Value& affix) {
  return kSide == Side::kLeft ? text.starts_with(affix.string()) : text.ends_with(affix.string());
}

template <Side kSide>
Value affix_method(const Value& self, const Arguments& arguments) {
  const Value& wanted = only_argument(arguments);
  return std::ranges::any_of(
      wanted.flavor() == Value::Flavor::kTuple ? wanted.items() : List{wanted},
      [&](const Value& affix) { return has_affix<kSide>(self.string(), affix); });
}

template <Side kSide>
Value remove_affix_method(const Value& self, const Arguments& arguments) {
  const Value& affix = only_argument(arguments);
  if (!has_affix<kSide>(self.string(), affix)) return self;
  const size_t size = affix.string().size();
  return self.string().substr(kSide == Side::kLeft ? size : 0, self.string().size() - size);
}

template <Side kSide>
Value find_method(const Value& self, const Arguments& arguments) {
  const std::string_view text = self.string();
  const std::string& part = only_argument(arguments).string();
  const size_t at = kSide == Side::kLeft ? text.find(part) : text.rfind(part);
  return at == std::string_view::npos ? Value(int64_t{-1}) : count_characters(text.substr(0, at));
}

// Fields are {}, {0} or {name}, with no format specification.
Value format_method(const Value& self, const Arguments& arguments) {
  std::string_view rest = self.string();
  std::string result;
  size_t next = 0;
  for (size_t at = rest.find_first_of("{}"); at != std::string_view::npos;
       at = rest.find_first_of("{}")) {
    result += rest.substr(0, at);
    rest.remove_prefix(at);
    size_t end = 1;
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      result += rest[0];
    } else {
      end = rest.find('}');
      if (end == 0 || end == std::string_view::npos) fail("the format's braces do not match");
      const std::string_view field = rest.substr(1, end - 1);
      const size_t position =
          field.empty() ? next++ : parse_number<size_t>(field).value_or(SIZE_MAX);
      result += to_str(arguments.require(position, field));
      check_string_size(result.size());
    }
    rest.remove_prefix(end + 1);
  }
  return result.append(rest);
}

const Methods& string_methods() {
  static const Methods kMethods{
      {"strip", strip_method<Side::kBoth>},
      {"lstrip", strip_method<Side::kLeft>},
      {"rstrip", strip_method<Side::kRight>},
      {"split", split_method<Side::kLeft>},
      {"rsplit", split_method<Side::kRight>},
      {"startswith", affix_method<Side::kLeft>},
      {"endswith", affix_method<Side::kRight>},
      {"removeprefix", remove_affix_method<Side::kLeft>},
      {"removesuffix", remove_affix_method<Side::kRight>},
      {"find", find_method<Side::kLeft>},
      {"rfind", find_method<Side::kRight>},
      {"format", format_method},
      {"lower",
       [](const Value& self, const Arguments&) -> Value {
         return {to_lower(self.string()), self.flavor()};
       }},
      {"upper",
       [](const Value& self, const Arguments&) -> Value {
         return {to_upper(self.string()), self.flavor()};
       }},
      {"capitalize",
       [](const Value& self, const Arguments&) -> Value {
         return {capitalize(self.string()), self.flavor()};
       }},
      {"title",
       [](const Value& self, const Arguments&) -> Value { return title(self.string(), is_cased); }},
      {"splitlines",
       [](const Value& self, const Arguments& arguments) {
         arguments.allow({});
         return list_of(split_lines(self.string()));
       }},
      {"count",
       [](const Value& self, const Arguments& arguments) -> Value {
         return split(self.string(), only_argument(arguments).string(), kNoLimit, Side::kLeft)
                    .size() -
                1;
       }},
      {"join",
       [](const Value& self, const Arguments& arguments) {
         return apply_filter("join", only_argument(arguments), {{self}});
       }},
      {"replace",
       [](const Value& self, const Arguments& arguments) {
         return apply_filter("replace", self, arguments);
       }},
  };
  return kMethods;
}

const Methods& dict_methods() {
  static const Methods kMethods{
      {"items",
       [](const Value& self, const Arguments&) -> Value {
         return {self.as<Dict>()->pairs(), Value::Flavor::kView};
       }},
      {"keys",
       [](const Value& self, const Arguments&) -> Value {
         return {self.items(), Value::Flavor::kView};
       }},
      {"values",
       [](const Value& self, const Arguments&) -> Value {
         List values;
         for (const auto& [key, value] : self.as<Dict>()->entries()) values.push_back(value);
         return {std::move(values), Value::Flavor::kView};
       }},
      {"get",
       [](const Value& self, const Arguments& arguments) {
         const Value* found = self.as<Dict>()->find(arguments.require(0, "key"));
         return found != nullptr ? *found : arguments.get(1, "default", None{});
       }},
  };
  return kMethods;
}

const Methods& list_methods() {
  static const Methods kMethods{
      {"count",
       [](const Value& self, const Arguments& arguments) -> Value {
         return std::ranges::count(*self.as<List>(), only_argument(arguments));
       }},
      {"index",
       [](const Value& self, const Arguments& arguments) -> Value {
         const List& items = *self.as<List>();
         const auto found = std::ranges::find(items, only_argument(arguments));
         if (found == items.end()) fail("the item is not in the list");
         return found - items.begin();
       }},
  };
  return kMethods;
}

std::optional<Value> find_method_of(const Value& object, const Value& name) {
  const Methods* methods = nullptr;
  if (object.is<std::string>()) methods = &string_methods();
  if (object.is<Dict>()) methods = &dict_methods();
  if (object.is<List>()) methods = &list_methods();
  if (methods == nullptr || !name.is<std::string>() || !methods->contains(name.string())) return {};
  // Markup's methods escape their arguments, or return more markup.
  constexpr std::array kNotForMarkup{"format", "join",  "removeprefix", "removesuffix", "replace",
                                     "rsplit", "split", "splitlines",   "title"};
  if (object.flavor() == Value::Flavor::kMarkup &&
      std::ranges::count(kNotForMarkup, name.string()) != 0) {
    fail("'{}' is not supported on a string that is marked safe", name.string());
  }
  return Value::method(methods->at(name.string()), object);
}

std::optional<Value> find_item(const Value& object, const Value& key) {
  const Dict* dict =
      object.is<Namespace>() ? object.as<Namespace>()->members.get() : object.as<Dict>();
  if (const Value* member = dict != nullptr ? dict->find(key) : nullptr) return *member;
  if (!key.is_integer() || (!object.is<List>() && !object.is<std::string>())) return std::nullopt;
  const auto size = static_cast<int64_t>(object.length());
  const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return std::nullopt;
  return object.is<List>() ? (*object.as<List>())[index] : split_characters(object.string())[index];
}

Value found_or_undefined(std::optional<Value> found, const Value& object, const Value& key) {
  if (found) return *std::move(found);
  if (object.is<Undefined>()) object.unexpected("an object");
  return Undefined{fmt::format("{} has no member {}", object.type_name(), to_repr(key))};
}

}  // namespace

Value get_attribute(const Value& object, const std::string& name) {
  const Value key = name;
  const std::optional<Value> method = find_method_of(object, key);
  return found_or_undefined(method ? method : find_item(object, key), object, key);
}

Value get_item(const Value& object, const Value& key) {
  const std::optional<Value> item = find_item(object, key);
  return found_or_undefined(item ? item : find_method_of(object, key), object, key);
}

}  // namespace isoline::text::jinja
