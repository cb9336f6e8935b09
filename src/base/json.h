#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fields.h"

namespace isoline {

inline constexpr size_t kMaxJsonDepth = 128;

struct JsonRules {
  bool allow_repeated_keys = true;  // The last one wins, as in Python.
  size_t max_values = SIZE_MAX;
};

// Parses in time linear in the text. Throws an InputError that starts with `source`.
Json parse_json(std::string_view text, std::string_view source, const JsonRules& rules = {});
Json read_json_file(const std::filesystem::path& path);

// Compact unless an indent is given, with U+FFFD in place of invalid UTF-8.
std::string to_text(const Json& value, int indent = -1);

// Adds a member that the caller knows to be new, without the linear search of operator[].
void append_member(Json& object, std::string key, Json value);

}  // namespace isoline
