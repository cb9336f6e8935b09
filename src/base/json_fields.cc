#include "base/json_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace isoline {
namespace {

// Whole numbers written as 2.0 count too: some languages' JSON writers know no other kind.
template <typename T>
std::optional<T> to_integer(const Json& value) {
  const auto fit = [](auto number) {
    return std::in_range<T>(number) ? std::optional(static_cast<T>(number)) : std::nullopt;
  };
  if (value.is_number_unsigned()) return fit(value.get<uint64_t>());
  if (value.is_number_integer()) return fit(value.get<int64_t>());
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (std::abs(number) > 0x1p53 || number != std::floor(number)) return std::nullopt;
  return fit(static_cast<int64_t>(number));
}

std::string describe(const Json& value) {
  constexpr size_t kMaxShown = 40;
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  const std::string text = to_text(value);
  return text.size() <= kMaxShown ? text : "a long string";
}

}  // namespace

JsonFields::JsonFields(Json object, std::string source)
    : object_(std::make_shared<const Json>(std::move(object))), source_(std::move(source)) {
  if (!object_->is_object()) {
    isoline::reject("{} must be a JSON object, not {}", source_.empty() ? "the input" : source_,
                    describe(*object_));
  }
}

JsonFields::JsonFields(const JsonFields& parent, const Json& object, std::string_view key)
    : object_(parent.object_, &object),
      source_(parent.source_),
      path_(fmt::format("{}{}.", parent.path_, key)) {}

JsonFields JsonFields::read(const std::filesystem::path& path) {
  return {read_json_file(path), path.string()};
}

JsonFields JsonFields::parse(std::string_view text, const std::string& source) {
  return {parse_json(text, source), source};
}

JsonFields JsonFields::with(const std::string& key, Json value) const {
  Json changed = *object_;
  changed[key] = std::move(value);
  JsonFields copy(std::move(changed), source_);
  copy.path_ = path_;
  return copy;
}

JsonFields JsonFields::with_defaults(std::string_view defaults) const {
  Json filled = parse_json(defaults, "the defaults");
  filled.update(*object_);
  JsonFields copy(std::move(filled), source_);
  copy.path_ = path_;
  return copy;
}

const Json* JsonFields::find(std::string_view key) const {
  const auto member = object_->find(key);
  return member == object_->end() || member->is_null() ? nullptr : &*member;
}

bool JsonFields::is_null(std::string_view key) const { return object_->contains(key) && !has(key); }

std::vector<std::string> JsonFields::keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

void JsonFields::allow_only(std::initializer_list<std::string_view> known) const {
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    if (!value.is_null() && std::ranges::count(known, key) == 0) reject(key, "is not supported");
  }
}

template <typename T>
T JsonFields::convert(const Json& value, std::string_view key) const {
  std::string expected;
  if constexpr (std::is_same_v<T, JsonFields>) {
    if (value.is_object()) return JsonFields(*this, value, key);
    expected = "an object";
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (value.is_string()) return value.get<T>();
    expected = "a string";
  } else if constexpr (std::is_same_v<T, bool>) {
    if (value.is_boolean()) return value.get<T>();
    expected = "true or false";
  } else if constexpr (std::is_same_v<T, double>) {
    if (value.is_number()) return value.get<T>();
    expected = "a number";
  } else {
    if (const std::optional<T> number = to_integer<T>(value)) return *number;
    expected = std::is_signed_v<T> ? fmt::format("a {}-bit integer", 8 * sizeof(T))
                                   : "a non-negative integer";
  }
  reject(key, fmt::format("must be {}, not {}", expected, describe(value)));
}

template <typename T>
std::optional<T> JsonFields::get(std::string_view key) const {
  const Json* value = find(key);
  return value != nullptr ? std::optional(convert<T>(*value, key)) : std::nullopt;
}

template <typename T>
std::vector<T> JsonFields::list(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {convert<T>(*value, key)};
  std::vector<T> items;
  items.reserve(value->size());
  for (const Json& item : *value) {
    items.push_back(convert<T>(item, fmt::format("{}[{}]", key, items.size())));
  }
  return items;
}

void JsonFields::reject(std::string_view key, std::string_view problem) const {
  const std::string field = path_ + std::string(key);
  throw InputError(fmt::format("{}{}'{}' {}", source_, source_.empty() ? "" : ": ", field, problem),
                   field);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define ISOLINE_INSTANTIATE(T)                                         \
  template T JsonFields::convert(const Json&, std::string_view) const; \
  template std::optional<T> JsonFields::get(std::string_view) const;   \
  template std::vector<T> JsonFields::list(std::string_view) const;
// NOLINTEND(bugprone-macro-parentheses)
ISOLINE_INSTANTIATE(bool)
ISOLINE_INSTANTIATE(int32_t)
ISOLINE_INSTANTIATE(int64_t)
ISOLINE_INSTANTIATE(size_t)
ISOLINE_INSTANTIATE(double)
ISOLINE_INSTANTIATE(std::string)
ISOLINE_INSTANTIATE(JsonFields)
#undef ISOLINE_INSTANTIATE

}  // namespace isoline
