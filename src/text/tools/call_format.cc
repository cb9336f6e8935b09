#include "text/tools/call_format.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/strings.h"

namespace isoline::text {
namespace {

// With Python's spaces, and perhaps its words for the constants.
std::string write_value(const Json& value, bool as_python) {
  if (as_python && value.is_null()) return "None";
  if (as_python && value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (!value.is_structured()) return to_text(value);
  std::vector<std::string> members;
  for (const auto& [key, member] : value.items()) {
    members.push_back((value.is_object() ? to_text(key) + ": " : "") +
                      write_value(member, as_python));
  }
  return value.is_object() ? fmt::format("{{{}}}", fmt::join(members, ", "))
                           : fmt::format("[{}]", fmt::join(members, ", "));
}

std::string write_arguments(const Json& arguments, const CallFormat& format) {
  const grammar::Notation notation = format.arguments;
  if (notation == grammar::Notation::kGemma) return grammar::to_gemma_notation(arguments);
  if (notation == grammar::Notation::kObject) return write_value(arguments, false);
  std::string text;
  for (const auto& [key, value] : arguments.items()) {
    if (notation == grammar::Notation::kKeywords) {
      text += fmt::format("{}{}={}", text.empty() ? "" : ", ", key, write_value(value, true));
    } else {
      text += fmt::format("{}{}{}{}{}", format.tags.key_open, key, format.tags.value_open,
                          value.is_string() ? value.get<std::string>() : write_value(value, false),
                          format.tags.value_close);
    }
  }
  return text;
}

}  // namespace

std::string CallFormat::marker() const {
  if (list_open.ends_with('>')) return std::string(list_open);
  const std::string text = opening();
  const size_t bracket = text.find("][");
  const std::string word =
      text.substr(0, bracket != text.npos ? bracket + 1 : text.find_first_of("\n{"));
  return word.size() > 1 ? word : "";
}

std::string_view CallFormat::end_of_name() const {
  if (!trim(middle).empty()) return trim(middle);
  return arguments == grammar::Notation::kParameters ? "<" : "{";
}

std::string CallFormat::head(const std::string& name) const {
  const std::string quoted = to_text(name);
  return fmt::format("{}{}{}{}", open, is_json() ? quoted.substr(1, quoted.size() - 2) : name,
                     is_numbered ? ":0" : "", middle);
}

std::string CallFormat::trigger(const std::string& name) const {
  if (marker().empty()) return std::string(list_open) + head(name);
  return list_open.empty() ? opening() : marker();
}

std::vector<const CallFormat*> find_call_formats(std::string_view name) {
  std::vector<const CallFormat*> found;
  for (const CallFormat& format : kCallFormats) {
    if (std::ranges::count(split(format.names, " "), name) > 0) found.push_back(&format);
  }
  return found;
}

std::string write_calls(const CallFormat& format,
                        std::span<const std::pair<std::string, Json>> calls) {
  std::vector<std::string> texts;
  for (const auto& [name, arguments] : calls) {
    texts.push_back(
        fmt::format("{}{}{}", format.head(name), write_arguments(arguments, format), format.close));
  }
  return fmt::format("{}{}{}", format.list_open, fmt::join(texts, format.separator),
                     format.list_close);
}

std::string without_spaces(std::string_view text) {
  std::string kept(text);
  std::erase_if(kept, is_ascii_space);
  return kept;
}

}  // namespace isoline::text
