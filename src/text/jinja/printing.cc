#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

// fmt prints the same shortest digits as Python, and turns to an exponent at the same sizes.
std::string float_repr(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Each character of `escaped` is written as a backslash and the matching one of `letters`.
template <typename Spell>
std::string quote(std::string_view text, char mark, std::string_view escaped,
                  std::string_view letters, const Spell& spell) {
  std::string result(1, mark);
  while (!text.empty()) {
    const Character character = first_character(text);
    if (const size_t index = escaped.find(text[0]); index != std::string_view::npos) {
      result += {'\\', letters[index]};
    } else if (text[0] == mark) {
      result += {'\\', mark};
    } else {
      result += spell(static_cast<uint32_t>(character.code));
    }
    text.remove_prefix(character.size);
  }
  return result + mark;
}

std::string string_repr(const std::string& text) {
  const bool use_double =
      text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  return quote(text, use_double ? '"' : '\'', "\\\n\r\t", "\\nrt", [](uint32_t code) {
    if (is_printable(code)) return to_utf8(code);
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  std::string take() { return std::move(out_); }

  void write(const Value& value, size_t level) {
    check_string_size(out_.size());
    if (const auto* list = value.as<List>()) {
      write_each(*list, "[]", level, [&](const Value& item) { write(item, level + 1); });
    } else if (const auto* dict = value.as<Dict>()) {
      auto entries = dict->entries();
      if (style_.sort_keys) {
        std::ranges::stable_sort(entries, std::less(), &std::pair<Value, Value>::first);
      }
      write_each(entries, "{}", level, [&](const auto& entry) {
        out_ += scalar(entry.first.template is<std::string>() ? entry.first : scalar(entry.first));
        out_ += style_.key_separator;
        write(entry.second, level + 1);
      });
    } else {
      out_ += scalar(value);
    }
  }

 private:
  template <typename Items, typename WriteItem>
  void write_each(const Items& items, std::string_view brackets, size_t level,
                  const WriteItem& write_item) {
    out_ += brackets[0];
    for (size_t i = 0; i < items.size(); ++i) {
      if (i != 0) out_ += style_.item_separator;
      break_line(level + 1);
      write_item(items[i]);
    }
    if (!items.empty()) break_line(level);
    out_ += brackets[1];
  }

  void break_line(size_t level) {
    if (!style_.indent) return;
    out_ += '\n';
    for (size_t i = 0; i < level; ++i) out_ += *style_.indent;
  }

  std::string scalar(const Value& value) const {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (value.is_number()) {
      return replace_all(replace_all(to_repr(value), "inf", "Infinity"), "nan", "NaN");
    }
    if (!value.is<std::string>()) value.unexpected("something that JSON can hold");
    return quote(value.string(), '"', "\\\n\r\t\b\f", "\\nrtbf", [&](uint32_t code) {
      if (code >= ' ' && (code <= '~' || !style_.ensure_ascii)) return to_utf8(code);
      if (code < 0x10000) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10U), 0xDC00 + (code & 0x3FFU));
    });
  }

  const JsonStyle& style_;
  std::string out_;
};

}  // namespace

std::string to_str(const Value& value) {
  if (value.is<std::string>()) return value.string();
  return value.is<Undefined>() ? "" : to_repr(value);
}

std::string to_repr(const Value& value) {
  if (value.is<None>()) return "None";
  if (value.is<Undefined>()) return "Undefined";
  if (value.is<bool>()) return value.truthy() ? "True" : "False";
  if (value.is<int64_t>()) return std::to_string(value.integer());
  if (value.is<double>()) return float_repr(value.number());
  if (value.flavor() == Value::Flavor::kMarkup) {
    return "Markup(" + string_repr(value.string()) + ")";
  }
  if (value.is<std::string>()) return string_repr(value.string());

  std::string members;
  const auto add = [&](const std::string& member) {
    members += members.empty() ? member : ", " + member;
    check_string_size(members.size());
  };
  if (const auto* dict = value.as<Dict>()) {
    for (const auto& [key, member] : dict->entries()) add(to_repr(key) + ": " + to_repr(member));
    return "{" + members + "}";
  }
  if (!value.is<List>()) value.unexpected("something that can be printed");
  if (value.flavor() == Value::Flavor::kView) {
    fail("printing a range or a dict's view is not supported");
  }
  for (const Value& item : *value.as<List>()) add(to_repr(item));
  if (value.flavor() != Value::Flavor::kTuple) return "[" + members + "]";
  return "(" + members + (value.length() == 1 ? ",)" : ")");
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.take();
}

std::string escape_html(const Value& value) {
  return value.flavor() == Value::Flavor::kMarkup ? to_str(value)
                                                  : isoline::escape_html(to_str(value));
}

}  // namespace isoline::text::jinja
