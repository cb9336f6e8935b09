#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace isoline::text::jinja {

// Python's str() and repr().
std::string to_str(const Value& value);
std::string to_repr(const Value& value);

// The arguments of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};
std::string to_json(const Value& value, const JsonStyle& style);

// As markupsafe does it: a value that is markup already is left alone.
std::string escape_html(const Value& value);

}  // namespace isoline::text::jinja
