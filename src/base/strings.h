#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace isoline {

inline constexpr std::string_view kAsciiSpace = " \t\n\r\f\v";

inline bool is_ascii_space(char c) { return kAsciiSpace.find(c) != std::string_view::npos; }

std::string_view trim(std::string_view text, std::string_view characters = kAsciiSpace);
// The stretches between any of the separators, without the empty ones.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
std::string ascii_lower(std::string_view text);
// `from` must not be empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
// Whether `part` is one or more whole, consecutive components of a dotted path.
bool has_dotted_part(std::string_view path, std::string_view part);
// As a switch in the environment is read: 1, true, yes or on.
bool is_on(std::string_view word);
// Makes text safe inside an element or a quoted attribute.
std::string escape_html(std::string_view text);
std::string percent_decode(std::string_view text);
std::string to_base64(std::string_view bytes);
// Takes either alphabet, with or without padding and line breaks.
std::optional<std::string> from_base64(std::string_view text);

// The number that the whole text spells, whatever the locale.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto result = std::from_chars(text.begin(), text.end(), value);
  return result.ec == std::errc() && result.ptr == text.end() ? std::optional(value) : std::nullopt;
}

// Sixteen random bytes, which nobody can guess.
std::string random_hex();

}  // namespace isoline
