#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"

// Parsers for the values of flags. Each throws an InputError that reads well after a flag's name.
namespace isoline::config {

// Without the plus sign and the underscores between digits that YAML and Python allow in a number.
std::string plain_numeral(std::string_view text);

// Takes vLLM's suffixes: 32k is 32,000 and 32K is 32,768; likewise m, g and t. 1.5k is allowed.
size_t parse_size(const std::string& text, size_t least, size_t most);
std::optional<size_t> parse_suffixed(const std::string& text);
int64_t parse_integer(const std::string& text, int64_t least = INT64_MIN, int64_t most = INT64_MAX);
double parse_real(const std::string& text);
log::Level parse_log_level(const std::string& text);
// Gives the text back, if it is a JSON object.
std::string parse_object(const std::string& text);

// Gives the variable's value to a parser, if it is set, and puts its name on the parser's errors.
void from_variable(const char* name, const std::function<void(const std::string&)>& parse);

// For a variable that narrows access: one that is set but empty is most likely a secret gone
// astray.
void refuse_if_empty(const char* variable);

// "; did you mean X?" for the nearest of the names, or nothing if none is near.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names);

template <typename T>
T parse_choice(const std::string& text,
               const std::vector<std::pair<std::string_view, T>>& choices) {
  std::vector<std::string_view> names;
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
    names.push_back(name);
  }
  reject("must be one of {}; not '{}'", fmt::join(names, ", "), text);
}

}  // namespace isoline::config
