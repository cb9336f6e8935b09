#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

// One line per event on standard error. Control characters are escaped, so that text from a user
// or a checkpoint cannot forge a line.
namespace isoline::log {

enum class Level : unsigned char { kInfo, kWarning, kError };

void set_threshold(Level level);
// From now on each line is a JSON object, with the keys of vLLM's.
void use_json();

// `fields` are more members for that object, each with a comma before it.
void write(Level level, std::string_view message, std::string_view fields = {});

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace isoline::log
