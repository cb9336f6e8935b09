#include "text/tokenizer/charsmap.h"

#include <utf8proc.h>

#include <cstring>

#include "base/cancellation.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

// utf8proc may not know the marks of Unicode 16 and 17, so an old one stands in for them.
int32_t as_known(char32_t code) {
  const bool is_recent_mark =
      code == 0x897 || (code >= 0x1ACF && code <= 0x1ADD) || (code >= 0x1AE0 && code <= 0x1AEB);
  return static_cast<int32_t>(is_recent_mark ? 0x300 : code);
}

std::string_view take_grapheme(std::string_view& rest) {
  Character last = first_character(rest);
  size_t size = last.size;
  for (int32_t state = 0; size < rest.size(); size += last.size) {
    const Character next = first_character(rest.substr(size));
    if (utf8proc_grapheme_break_stateful(as_known(last.code), as_known(next.code), &state)) {
      break;
    }
    last = next;
  }
  return std::exchange(rest, rest.substr(size)).substr(0, size);
}

}  // namespace

// In base64: the trie's size in bytes, the trie, and the replacements.
Charsmap::Charsmap(const JsonFields& step) {
  const auto encoded = step.get<std::string>("precompiled_charsmap", "");
  if (encoded.empty()) return;
  const std::string bytes = from_base64(encoded).value_or("");
  uint32_t trie_bytes = 0;
  if (bytes.size() >= 4) std::memcpy(&trie_bytes, bytes.data(), 4);
  if (trie_bytes < 4 || trie_bytes > bytes.size() - 4)
    step.reject("precompiled_charsmap", "is damaged");
  units_.resize(trie_bytes / 4);
  std::memcpy(units_.data(), &bytes[4], units_.size() * 4);
  replacements_ = bytes.substr(4 + trie_bytes);
  if (!is_valid_utf8(replacements_)) step.reject("precompiled_charsmap", "is damaged");
}

// As in `tokenizers`, the shortest entry that starts the text replaces all of it.
std::optional<std::string_view> Charsmap::replacement_of(std::string_view text) const {
  const auto unit_at = [&](size_t index) { return index < units_.size() ? units_[index] : 0; };
  const auto offset_of = [](uint32_t unit) { return (unit >> 10U) << ((unit & 0x200U) >> 6U); };
  size_t node = offset_of(unit_at(0));
  for (const unsigned char byte : text) {
    const uint32_t unit = unit_at(node ^= byte);
    if (byte == 0 || (unit & 0x8000'00FFU) != byte) break;
    node ^= offset_of(unit);
    if ((unit & 0x100U) == 0) continue;
    return &replacements_[std::min<size_t>(unit_at(node) & 0x7FFF'FFFFU, replacements_.size())];
  }
  return std::nullopt;
}

std::string Charsmap::operator()(std::string_view text) const {
  constexpr size_t kLongestWholeGrapheme = 5;
  std::string result;
  while (!text.empty()) {
    throw_if_cancelled();
    const std::string_view grapheme = take_grapheme(text);
    const auto whole =
        grapheme.size() <= kLongestWholeGrapheme ? replacement_of(grapheme) : std::nullopt;
    if (whole || first_character(grapheme).size == grapheme.size()) {
      result += whole.value_or(grapheme);
      continue;
    }
    for (const std::string_view character : split_characters(grapheme))
      result += replacement_of(character).value_or(character);
  }
  return repair_utf8(result);
}

}  // namespace isoline::text
