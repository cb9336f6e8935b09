#pragma once

#include <optional>
#include <string>

#include "base/json_fields.h"
#include "text/grammar/builder.h"

namespace isoline::grammar {

// Bounded, so that a model cannot put a value off for ever.
inline constexpr const char* kJsonWhitespace = R"(( |\n[ \t]{0,40})?)";

// A parameter is: key_open KEY value_open VALUE value_close.
struct ParameterTags {
  std::string_view key_open = "<parameter=";
  std::string_view value_open = ">\n";
  std::string_view value_close = "\n</parameter>\n";
  std::string_view not_in_keys = ">";
};

struct JsonStyle {
  // A regular expression for what may stand around members. None for Python's `{"a": 1, "b": 2}`.
  std::optional<std::string> whitespace = kJsonWhitespace;
  bool any_order = false;            // Else properties come in the schema's.
  const Grammar* strings = nullptr;  // What each string must match, in place of its keywords.
  ParameterTags tags;
};

enum class Notation : uint8_t {
  kValue,
  kObject,
  kParameters,  // An object as elements, such as Qwen3-Coder's `<parameter=NAME>`.
  kGemma,       // As JSON, but keys are bare, and strings stand unescaped between kGemmaQuote.
  kKeywords,    // An object as Python's keyword arguments.
};

inline constexpr size_t kMaxKeywordBytes = 256;
inline constexpr std::string_view kNotInKeywords = "=,()[]{}\"'";

inline constexpr std::string_view kGemmaQuote = "<|\"|>";
std::string to_gemma_notation(const Json& value);

// Adds texts that are all valid under a JSON schema, and returns their rule. Where some properties
// are named, others come only if the schema invites them. Throws an InputError that names the place
// of a keyword that it cannot enforce.
RuleId add_json_schema(Builder& builder, const Json& schema, const JsonStyle& style = {},
                       Notation notation = Notation::kValue);

// The types that a schema allows for one property of an object; see `Types`.
unsigned property_types(const Json& schema, const std::string& name);

}  // namespace isoline::grammar
