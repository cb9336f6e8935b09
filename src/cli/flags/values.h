#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"

// Parsers for the values of flags. Each throws an InputError that reads well after a flag's name.
namespace isoline::cli {

// Takes vLLM's suffixes: 32k is 32,000 and 32K is 32,768; likewise m, g and t. 1.5k is allowed.
size_t parse_size(const std::string& text, size_t least, size_t most);
int64_t parse_integer(const std::string& text, int64_t least = INT64_MIN, int64_t most = INT64_MAX);
double parse_real(const std::string& text);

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

}  // namespace isoline::cli
