#include "text/jinja/python_strings.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/value.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

// Takes characters off one end of `text` while `test` holds, and returns them.
template <typename Test>
std::string_view take_while(std::string_view& text, Side side, const Test& test) {
  const std::string_view whole = text;
  while (!text.empty()) {
    const Character edge = side == Side::kLeft ? first_character(text) : last_character(text);
    if (!test(edge.code)) break;
    text = text.substr(side == Side::kLeft ? edge.size : 0, text.size() - edge.size);
  }
  return whole.substr(side == Side::kLeft ? 0 : text.size(), whole.size() - text.size());
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

}  // namespace

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

std::string_view strip(std::string_view text, Side side,
                       std::optional<std::string_view> characters) {
  const auto strippable = [&](char32_t code) {
    return characters ? characters->find(to_utf8(code)) != std::string_view::npos : is_space(code);
  };
  if (side != Side::kRight) take_while(text, Side::kLeft, strippable);
  if (side != Side::kLeft) take_while(text, Side::kRight, strippable);
  return text;
}

std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t limit,
                                    Side from) {
  if (separator && separator->empty()) fail("the separator is empty");
  std::vector<std::string_view> parts;
  for (; parts.size() <= kMaxListItems; limit -= limit > 0 ? 1 : 0) {
    if (!separator) {
      text = strip(text, from);
      if (text.empty() || limit == 0) break;
      parts.push_back(take_while(text, from, [](char32_t code) { return !is_space(code); }));
      continue;
    }
    const size_t at = from == Side::kLeft ? text.find(*separator) : text.rfind(*separator);
    if (at == std::string_view::npos || limit == 0) break;
    const std::string_view before = text.substr(0, at);
    const std::string_view after = text.substr(at + separator->size());
    parts.push_back(from == Side::kLeft ? before : after);
    text = from == Side::kLeft ? after : before;
  }
  if (separator || !text.empty()) parts.push_back(text);
  if (from == Side::kRight) std::ranges::reverse(parts);
  return parts;
}

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(
        take_while(text, Side::kLeft, [](char32_t code) { return !is_line_break(code); }));
    if (!text.empty()) {
      text.remove_prefix(text.starts_with("\r\n") ? 2 : first_character(text).size);
    }
  }
  return lines;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit) {
  std::string result;
  for (size_t search = 0; limit != 0; limit -= limit > 0 ? 1 : 0) {
    const size_t at = text.find(from, search);
    if (at == std::string_view::npos) break;
    result.append(text.substr(0, at)).append(to);
    check_string_size(result.size());
    text.remove_prefix(at + from.size());
    // The empty string is found once between each two characters.
    if (from.empty()) search = text.empty() ? 1 : first_character(text).size;
  }
  return result.append(text);
}

std::string capitalize(std::string_view text) {
  if (text.empty()) return "";
  const size_t first = first_character(text).size;
  const std::string capitals = to_upper(text.substr(0, first));  // Two of them for ß.
  const size_t kept = first_character(capitals).size;
  return capitals.substr(0, kept) + to_lower(capitals.substr(kept).append(text.substr(first)));
}

std::string title(std::string_view text, bool (*in_word)(char32_t)) {
  std::string result;
  while (!text.empty()) {
    result += take_while(text, Side::kLeft, [&](char32_t code) { return !in_word(code); });
    result += capitalize(take_while(text, Side::kLeft, in_word));
  }
  return result;
}

}  // namespace isoline::text::jinja
