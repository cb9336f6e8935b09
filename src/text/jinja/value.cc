#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

constexpr size_t kItemBytes = 64;

thread_local size_t bytes_left = SIZE_MAX;

void handle(size_t bytes) {
  if (bytes > bytes_left) fail("rendering handles more than {} bytes", kMaxHandledBytes);
  bytes_left -= bytes;
}

std::string index_key(const Value& key) {
  if (key.is<std::string>()) return '"' + key.string();
  const bool whole = key.is<double>() && std::abs(key.number()) < 0x1p53 &&
                     key.number() == std::trunc(key.number());
  if (whole) return to_repr(static_cast<int64_t>(key.number()));
  return key.is<bool>() ? to_repr(key.integer()) : to_repr(key);
}

}  // namespace

HandlingLimit::HandlingLimit() { bytes_left = kMaxHandledBytes; }
HandlingLimit::~HandlingLimit() { bytes_left = SIZE_MAX; }

Value::Value(Undefined value) : data_(std::make_shared<const Undefined>(std::move(value))) {}

Value::Value(std::string text, Flavor flavor) : flavor_(flavor) {
  check_string_size(text.size());
  handle(kItemBytes + text.size());
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(List items, Flavor flavor) : flavor_(flavor) {
  if (items.size() > kMaxListItems) fail("a list has more than {} items", kMaxListItems);
  for (const Value& item : items) nest(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict dict) {
  for (const auto& [key, value] : dict.entries()) {
    nest(key);
    nest(value);
  }
  data_ = std::make_shared<const Dict>(std::move(dict));
}

Value::Value(Function function) : data_(std::make_shared<const Function>(std::move(function))) {}

Value Value::generator(List items) {
  Value result = None{};
  for (const Value& item : items) result.nest(item);
  result.data_ = Generator{std::make_shared<List>(std::move(items))};
  return result;
}

Value Value::method(Value (*function)(const Value&, const Arguments&), const Value& self) {
  Value result = Function(std::bind_front(function, self));
  result.nest(self);
  return result;
}

void Value::nest(const Value& member) {
  handle(kItemBytes);
  depth_ = std::max(depth_, member.depth_ + 1);
  if (depth_ > kMaxValueDepth) fail("a value is nested more than {} levels deep", kMaxValueDepth);
}

Value Value::from_json(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return json.get<double>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    List items;
    for (const Json& item : json) items.push_back(from_json(item));
    return items;
  }
  if (!json.is_object()) return None{};
  Dict dict;
  for (const auto& [key, member] : json.items()) dict.set(key, from_json(member));
  return dict;
}

const std::string& Value::string() const {
  if (!is<std::string>()) unexpected("a string");
  handle(as<std::string>()->size());
  return *as<std::string>();
}

int64_t Value::integer() const {
  if (!is_integer()) unexpected("an integer");
  return is<bool>() ? static_cast<int64_t>(*as<bool>()) : *as<int64_t>();
}

double Value::number() const {
  if (!is_number()) unexpected("a number");
  return is<double>() ? *as<double>() : static_cast<double>(integer());
}

size_t Value::length() const {
  if (is<std::string>()) return count_characters(string());
  if (const auto* list = as<List>()) return list->size();
  if (const auto* dict = as<Dict>()) return dict->entries().size();
  if (!is<Undefined>()) unexpected("something with a length");
  return 0;
}

List Value::items() const {
  if (is<List>() || is<Dict>()) handle(kItemBytes * length());
  if (const auto* list = as<List>()) return *list;
  if (const auto* generator = as<Generator>()) return std::exchange(*generator->rest, {});
  List items;
  if (const auto* text = as<std::string>()) {
    if (length() > kMaxListItems) fail("a list has more than {} items", kMaxListItems);
    for (const std::string_view character : split_characters(*text)) items.emplace_back(character);
  } else if (const auto* dict = as<Dict>()) {
    for (const auto& [key, value] : dict->entries()) items.push_back(key);
  } else if (!is<Undefined>()) {
    unexpected("something to loop over");
  }
  return items;
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (const auto* text = as<std::string>()) return !text->empty();
  if (is<List>() || is<Dict>()) return length() != 0;
  return !is<None>() && !is<Undefined>();
}

std::string_view Value::type_name() const {
  constexpr std::array kNames{"NoneType",  "bool", "int",  "float", "Namespace", "generator",
                              "Undefined", "str",  "list", "dict",  "function"};
  return flavor_ == Flavor::kTuple ? "tuple" : kNames[data_.index()];
}

void Value::unexpected(std::string_view wanted) const {
  if (const auto* undefined = as<Undefined>()) fail("{}", undefined->reason);
  fail("expected {}, not {}", wanted, type_name());
}

bool operator==(const Value& a, const Value& b) {
  handle(kItemBytes);
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.type_name() != b.type_name()) return false;
  if (a.is<std::string>()) return a.string() == b.string();
  if (a.is<List>()) return *a.as<List>() == *b.as<List>();
  if (a.is<Namespace>()) return a.as<Namespace>()->members == b.as<Namespace>()->members;
  if (a.is<Generator>()) return a.as<Generator>()->rest == b.as<Generator>()->rest;
  if (!a.is<Dict>()) return a.as<Function>() == b.as<Function>();
  return a.length() == b.length() &&
         std::ranges::all_of(a.as<Dict>()->entries(), [&](const auto& entry) {
           const Value* other = b.as<Dict>()->find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

bool operator<(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (a.is_number()) return a.number() < b.number();
  if (!a.is<List>() || !b.is<List>()) return a.string() < b.string();
  const auto [left, right] = std::ranges::mismatch(*a.as<List>(), *b.as<List>());
  return right != b.as<List>()->end() && (left == a.as<List>()->end() || *left < *right);
}

const Value* Dict::find(const Value& key) const {
  const auto found = index_.find(index_key(key));
  return found != index_.end() ? &entries_[found->second].second : nullptr;
}

void Dict::set(const Value& key, Value value) {
  const auto [slot, added] = index_.try_emplace(index_key(key), entries_.size());
  if (added) {
    entries_.emplace_back(key, std::move(value));
  } else {
    entries_[slot->second].second = std::move(value);
  }
}

List Dict::pairs() const {
  List pairs;
  for (const auto& [key, value] : entries_) {
    pairs.emplace_back(List{key, value}, Value::Flavor::kTuple);
  }
  return pairs;
}

const Value* Arguments::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

const Value& Arguments::require(size_t position, std::string_view name) const {
  const Value* value = find(position, name);
  if (value == nullptr) fail("the argument '{}' is missing", name);
  return *value;
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  const Value* value = find(position, name);
  return value != nullptr ? *value : fallback;
}

void Arguments::allow(std::initializer_list<std::string_view> names) const {
  if (positional.size() > names.size()) {
    fail("at most {} arguments are supported here", names.size());
  }
  for (const auto& [name, value] : named) {
    if (std::ranges::count(names, name) == 0) fail("the argument '{}' is not supported here", name);
  }
}

void check_string_size(size_t bytes) {
  if (bytes > kMaxStringBytes) fail("a string is longer than {} bytes", kMaxStringBytes);
}

}  // namespace isoline::text::jinja
