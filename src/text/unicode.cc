#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/cancellation.h"
#include "text/unicode_tables.h"

namespace isoline::text {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

const utf8proc_property_t& properties_of(char32_t code) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(code));
}

// Null if none of the sorted ranges holds the code.
const CodeRange* find_range(std::span<const CodeRange> ranges, char32_t code) {
  const auto range = std::ranges::lower_bound(ranges, code, {}, &CodeRange::last);
  return range != ranges.end() && range->first <= code ? &*range : nullptr;
}

size_t last_lead_byte(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && is_continuation(text[start])) --start;
  return start;
}

template <typename Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  while (!text.empty()) {
    const Character character = first_character(text);
    visit(character, text.substr(0, character.size));
    text.remove_prefix(character.size);
  }
}

// Python's upper(), in which a small letter may become several, as it does when folded: ß is SS.
std::string upper_of(char32_t code) {
  std::array<utf8proc_int32_t, 4> parts{static_cast<utf8proc_int32_t>(code)};
  std::array<utf8proc_int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(parts[0], folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  const bool expands = count > 1 && properties_of(code).category != UTF8PROC_CATEGORY_LU;
  std::string text;
  for (const auto part : expands ? std::span(folded).first(count) : std::span(parts).first(1)) {
    text += to_utf8(utf8proc_toupper(part));
  }
  return text;
}

// utf8proc's own reordering is quadratic in a run of combining marks.
void order_marks(std::vector<utf8proc_int32_t>& codes) {
  const auto rank = [](utf8proc_int32_t code) { return properties_of(code).combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::ranges::find(run, codes.end(), 0, rank);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, rank);
    run = end == codes.end() ? end : end + 1;
  }
}

}  // namespace

Character first_character(std::string_view text) {
  using enum Character::Status;
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1, kValid};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacement, 1, kInvalid};

  const size_t size = 2 + static_cast<size_t>(lead >= 0xE0) + static_cast<size_t>(lead >= 0xF0);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned char low = 0x80;
  unsigned char high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == text.size()) return {kReplacement, i, kIncomplete};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {kReplacement, i, kInvalid};
    code = (code << 6U) | (byte & 0x3FU);
  }
  return {code, size, kValid};
}

Character last_character(std::string_view text) {
  return first_character(text.substr(last_lead_byte(text)));
}

std::vector<std::string_view> split_characters(std::string_view text) {
  std::vector<std::string_view> characters;
  for_each_character(
      text, [&](Character /*character*/, std::string_view bytes) { characters.push_back(bytes); });
  return characters;
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

bool is_valid_utf8(std::string_view text) {
  bool valid = true;
  for_each_character(text, [&](Character character, std::string_view /*bytes*/) {
    valid = valid && character.status == Character::Status::kValid;
  });
  return valid;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  for_each_character(bytes, [&](Character character, std::string_view spelled) {
    text += character.status == Character::Status::kValid ? spelled : "\uFFFD";
  });
  return text;
}

size_t incomplete_suffix(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const Character last = last_character(bytes);
  return last.status == Character::Status::kIncomplete ? last.size : 0;
}

bool is_white_space(char32_t code) {
  const auto category = properties_of(code).category;
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(char32_t code) {
  // The two joiners, and the letters in circles and squares.
  static constexpr auto kOthers = std::to_array<CodeRange>({{0x200C, 0x200D},
                                                            {0x24B6, 0x24E9},
                                                            {0x1F130, 0x1F149},
                                                            {0x1F150, 0x1F169},
                                                            {0x1F170, 0x1F189}});
  const CodeRange* recent = find_range(kRecentCharacters, code);
  const std::string_view category =
      recent != nullptr ? recent->category
                        : utf8proc_category_string(static_cast<utf8proc_int32_t>(code));
  return category[0] == 'L' || category[0] == 'M' || category == "Nd" || category == "Nl" ||
         category == "Pc" || find_range(kOthers, code) != nullptr;
}

bool is_cased(char32_t code) {
  const auto category = properties_of(code).category;
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

std::string to_lower(std::string_view text) {
  std::string result;
  bool after_letter = false;
  while (!text.empty()) {
    const auto [code, size, status] = first_character(text);
    text.remove_prefix(size);
    if (code == U'İ') {
      result += "i\u0307";
    } else if (code == U'Σ' && after_letter &&
               (text.empty() || !is_cased(first_character(text).code))) {
      result += "ς";
    } else {
      result += to_utf8(utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    }
    after_letter = is_cased(code);
  }
  return result;
}

std::string to_upper(std::string_view text) {
  std::string result;
  for_each_character(text, [&](Character character, std::string_view /*bytes*/) {
    result += upper_of(character.code);
  });
  return result;
}

std::string normalize(std::string_view text, NormalForm form) {
  if (count_characters(text) == text.size()) return std::string(text);
  const bool compatibility = form == NormalForm::kNfkc || form == NormalForm::kNfkd;
  const auto decomposition =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));

  std::string result;
  std::vector<utf8proc_int32_t> codes;
  const auto flush = [&] {
    order_marks(codes);
    if (form == NormalForm::kNfc || form == NormalForm::kNfkc) {
      codes.resize(utf8proc_normalize_utf32(
          codes.data(), std::ssize(codes),
          static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
    }
    for (const utf8proc_int32_t code : codes) result += to_utf8(code);
    codes.clear();
  };
  for_each_character(text, [&](Character character, std::string_view bytes) {
    throw_if_cancelled();
    if (find_range(kNormalizedCharacters, character.code) == nullptr) {
      flush();
      result += bytes;
      return;
    }
    std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has the longest decomposition.
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code),
                                               parts.data(), parts.size(), decomposition, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  });
  flush();
  return result;
}

}  // namespace isoline::text
