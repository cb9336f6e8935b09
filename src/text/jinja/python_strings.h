#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Methods of Python's str, on UTF-8. A negative limit means no limit.
namespace isoline::text::jinja {

enum class Side : uint8_t { kLeft, kRight, kBoth };

// Strips white space unless `characters` are given.
std::string_view strip(std::string_view text, Side side,
                       std::optional<std::string_view> characters = std::nullopt);

// Splits at runs of white space unless a separator is given. `from` is the side to start at.
std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t limit,
                                    Side from);
std::vector<std::string_view> split_lines(std::string_view text);

std::string replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit);
std::string capitalize(std::string_view text);
// Capitalizes each run of characters for which `in_word` holds.
std::string title(std::string_view text, bool (*in_word)(char32_t));

bool is_space(char32_t code);

}  // namespace isoline::text::jinja
