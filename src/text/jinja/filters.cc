#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/python_strings.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

constexpr int64_t kZero = 0;

// Follows a path such as "function.name" or "0". None leaves the value as it is.
Value follow(Value value, const Value& path) {
  if (path.is<None>()) return value;
  if (!path.is<std::string>()) return get_item(value, path);
  for (const std::string_view part : split(path.string(), ".", -1, Side::kLeft)) {
    const std::optional<int64_t> index = parse_number<int64_t>(part);
    value = get_item(value, index ? Value(*index) : Value(part));
  }
  return value;
}

Arguments without_first(Arguments arguments, size_t count) {
  if (arguments.positional.size() < count) fail("the first argument cannot be given by name");
  arguments.positional.erase(arguments.positional.begin(),
                             arguments.positional.begin() + static_cast<ptrdiff_t>(count));
  return arguments;
}

// What items are compared by.
struct SortKey {
  Value case_sensitive;
  Value attribute;

  Value operator()(const Value& item) const {
    const Value key = follow(item, attribute);
    return key.is<std::string>() && !case_sensitive.truthy() ? to_lower(key.string()) : key;
  }
};

SortKey sort_key(const Arguments& arguments, size_t first) {
  return {arguments.get(first, "case_sensitive", false),
          arguments.get(first + 1, "attribute", None{})};
}

List sorted(List items, const SortKey& key, bool reverse) {
  std::ranges::stable_sort(
      items, [&](const Value& a, const Value& b) { return reverse ? b < a : a < b; }, key);
  return items;
}

Value sort(const Value& subject, const Arguments& arguments) {
  arguments.allow({"reverse", "case_sensitive", "attribute"});
  if (to_str(arguments.get(2, "attribute", "")).find(',') != std::string::npos) {
    fail("sorting by several attributes is not supported");
  }
  return sorted(subject.items(), sort_key(arguments, 1),
                arguments.get(0, "reverse", false).truthy());
}

Value items(const Value& subject, const Arguments& /*arguments*/) {
  if (subject.is<Undefined>()) return Value::generator({});
  if (!subject.is<Dict>()) subject.unexpected("a mapping");
  return Value::generator(subject.as<Dict>()->pairs());
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  arguments.allow({"case_sensitive", "by", "reverse"});
  const int64_t half = arguments.get(1, "by", "key") == "value" ? 1 : 0;
  return sorted(items(subject, {}).items(), {arguments.get(0, "case_sensitive", false), half},
                arguments.get(2, "reverse", false).truthy());
}

Value unique(const Value& subject, const Arguments& arguments) {
  const SortKey key = sort_key(arguments, 0);
  Dict seen;
  List kept;
  for (const Value& item : subject.items()) {
    if (seen.find(key(item)) == nullptr) kept.push_back(item);
    seen.set(key(item), true);
  }
  return Value::generator(std::move(kept));
}

template <bool kLargest>
Value extreme(const Value& subject, const Arguments& arguments) {
  return get_item(sorted(subject.items(), sort_key(arguments, 0), kLargest), kZero);
}

template <int64_t kIndex>
Value element(const Value& subject, const Arguments& /*arguments*/) {
  List items = subject.items();
  Value chosen = get_item(items, kIndex);
  if (subject.is<Generator>() && !items.empty()) {
    items.erase(items.begin());
    *subject.as<Generator>()->rest = std::move(items);
  }
  return chosen;
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  const Value path = kByAttribute ? arguments.require(0, "attribute") : None{};
  const Arguments test = without_first(arguments, kByAttribute ? 1 : 0);
  List kept;
  for (const Value& item : subject.truthy() ? subject.items() : List()) {
    const Value value = follow(item, path);
    const bool passes = test.positional.empty() ? value.truthy()
                                                : apply_test(test.positional[0].string(), value,
                                                             without_first(test, 1));
    if (passes == kKeep) kept.push_back(item);
  }
  return Value::generator(std::move(kept));
}

Value map(const Value& subject, const Arguments& arguments) {
  List results;
  for (const Value& item : subject.truthy() ? subject.items() : List()) {
    if (!arguments.positional.empty()) {
      results.push_back(
          apply_filter(arguments.positional[0].string(), item, without_first(arguments, 1)));
      continue;
    }
    const Value value = follow(item, arguments.require(0, "attribute"));
    const Value fallback = arguments.get(1, "default", None{});
    results.push_back(value.is<Undefined>() && !fallback.is<None>() ? fallback : value);
  }
  return Value::generator(std::move(results));
}

Value join(const Value& subject, const Arguments& arguments) {
  const std::string separator = to_str(arguments.get(0, "d", ""));
  const Value path = arguments.get(1, "attribute", None{});
  std::string text;
  bool first = true;
  for (const Value& item : subject.items()) {
    if (!std::exchange(first, false)) text += separator;
    text += to_str(follow(item, path));
    check_string_size(text.size());
  }
  return text;
}

Value sum(const Value& subject, const Arguments& arguments) {
  Value total = arguments.get(1, "start", kZero);
  for (const Value& item : subject.items()) {
    total = apply_operator("+", total, follow(item, arguments.get(0, "attribute", None{})));
  }
  return total;
}

Value reverse(const Value& subject, const Arguments& /*arguments*/) {
  if (subject.is<std::string>()) return slice(subject, None{}, None{}, int64_t{-1});
  List items = subject.items();
  std::ranges::reverse(items);
  return subject.is<Generator>() ? std::move(items) : Value::generator(std::move(items));
}

Value fallback(const Value& subject, const Arguments& arguments) {
  const bool missing =
      arguments.get(1, "boolean", false).truthy() ? !subject.truthy() : subject.is<Undefined>();
  return missing ? arguments.get(0, "default_value", "") : subject;
}

std::string indentation(const Value& width) {
  return width.is<std::string>() ? width.string() : apply_operator("*", " ", width).string();
}

Value indent(const Value& subject, const Arguments& arguments) {
  const std::string padding = indentation(arguments.get(0, "width", int64_t{4}));
  const std::string text = subject.string() + "\n";
  const bool blank_too = arguments.get(2, "blank", false).truthy();
  std::string result = arguments.get(1, "first", false).truthy() ? padding : "";
  bool first = true;
  for (const std::string_view line : split_lines(text)) {
    if (!std::exchange(first, false)) result += line.empty() && !blank_too ? "\n" : "\n" + padding;
    result += line;
    check_string_size(result.size());
  }
  return {std::move(result), subject.flavor()};
}

// transformers replaces Jinja's filter with one that neither escapes HTML nor sorts keys.
Value tojson(const Value& subject, const Arguments& arguments) {
  arguments.allow({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii", false).truthy(),
                  .sort_keys = arguments.get(3, "sort_keys", false).truthy()};
  if (const Value width = arguments.get(1, "indent", None{}); !width.is<None>()) {
    style.indent = indentation(width);
    style.item_separator = ",";
  }
  if (const Value separators = arguments.get(2, "separators", None{}); !separators.is<None>()) {
    style.item_separator = get_item(separators, kZero).string();
    style.key_separator = get_item(separators, int64_t{1}).string();
  }
  return to_json(subject, style);
}

Value to_float(const Value& subject, const Arguments& arguments) {
  if (subject.is_number() || subject.is<Undefined>()) return subject.number();
  std::string_view text = subject.is<std::string>() ? strip(subject.string(), Side::kBoth) : "";
  if (text.starts_with('+')) text.remove_prefix(1);
  const std::optional<double> number = parse_number<double>(text);
  return number ? *number : arguments.get(0, "default", 0.0);
}

Value to_int(const Value& subject, const Arguments& arguments) {
  arguments.allow({"default"});
  if (subject.is_integer()) return subject.integer();
  if (const auto exact = parse_number<int64_t>(subject.is<std::string>() ? subject.string() : "")) {
    return *exact;
  }
  const Value number = to_float(subject, {{None{}}});
  if (number.is<None>() || std::isnan(number.number())) return arguments.get(0, "default", kZero);
  if (std::abs(number.number()) >= 0x1p63) fail("{} does not fit in 64 bits", number.number());
  return static_cast<int64_t>(number.number());
}

Value round(const Value& subject, const Arguments& arguments) {
  arguments.allow({"precision"});
  const int64_t digits = arguments.get(0, "precision", kZero).integer();
  if (digits < 0 || digits > 100) fail("round takes a precision between 0 and 100");
  return subject.is_integer() ? subject
                              : to_float(fmt::format("{:.{}f}", subject.number(), digits), {});
}

bool in_title_word(char32_t code) {
  return !is_space(code) && std::u32string_view(U"-({[<").find(code) == std::u32string_view::npos;
}

}  // namespace

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string, Value (*)(const Value&, const Arguments&)> kFilters{
      {"d", fallback},
      {"default", fallback},
      {"dictsort", dictsort},
      {"first", element<0>},
      {"float", to_float},
      {"indent", indent},
      {"int", to_int},
      {"items", items},
      {"join", join},
      {"last", element<-1>},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"reverse", reverse},
      {"round", round},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"sum", sum},
      {"tojson", tojson},
      {"unique", unique},
  };
  if (kFilters.contains(name)) return kFilters.at(name)(subject, arguments);

  if (name == "length" || name == "count") return subject.length();
  if (name == "list") return subject.items();
  if (name == "abs") return subject.number() < 0 ? apply_operator("-", kZero, subject) : subject;
  if (name == "string") return subject.is<std::string>() ? subject : to_str(subject);
  if (name == "safe") return {to_str(subject), Value::Flavor::kMarkup};
  if (name == "e" || name == "escape") return {escape_html(subject), Value::Flavor::kMarkup};
  if (name == "title") return title(to_str(subject), in_title_word);
  if (name == "format") {
    if (!arguments.named.empty()) fail("format takes no named arguments here");
    return apply_operator("%", to_str(subject), {arguments.positional, Value::Flavor::kTuple});
  }
  if (name == "replace") {
    const Value limit = arguments.get(2, "count", None{});
    return replace(to_str(subject), to_str(arguments.require(0, "old")),
                   to_str(arguments.require(1, "new")), limit.is<None>() ? -1 : limit.integer());
  }
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "trim") {
    const Value text = apply_filter("string", subject, {});
    return (*get_attribute(text, name == "trim" ? "strip" : name).as<Function>())(arguments);
  }
  fail("the filter '{}' is not supported", name);
}

}  // namespace isoline::text::jinja
