#include "text/grammar/scanner.h"

#include <cctype>

#include "base/error.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

// As in ECMA-262, which JSON Schema's patterns follow.
std::optional<CharSet> class_named(char32_t letter) {
  switch (letter) {
    case 'd': return CharSet{{'0', '9'}};
    case 'w': return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return CharSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                     {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                     {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    case 'D':
    case 'W':
    case 'S': return ~*class_named(letter - 'A' + 'a');
    default: return std::nullopt;
  }
}

CharSet only(char32_t code) { return {{code, code}}; }

bool is_one_character(const CharSet& set) {
  return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].last;
}

}  // namespace

bool Scanner::take(std::string_view word) {
  const bool found = rest_.starts_with(word);
  if (found) skip(word.size());
  return found;
}

void Scanner::expect(std::string_view word) {
  if (!take(word)) reject(fmt::format("lacks a '{}'", word));
}

char32_t Scanner::character() {
  if (rest_.empty()) reject("ends too soon");
  const text::Character next = text::first_character(rest_);
  skip(next.size);
  return next.code;
}

char32_t Scanner::hexadecimal(size_t digits) {
  uint32_t code = 0;
  const std::string_view spelling = rest_.substr(0, digits);
  const auto parsed = std::from_chars(spelling.begin(), spelling.end(), code, 16);
  if (spelling.size() != digits || parsed.ec != std::errc() || parsed.ptr != spelling.end() ||
      code > kLastCharacter) {
    reject("has a bad hexadecimal escape");
  }
  skip(digits);
  return code;
}

char32_t Scanner::unicode_escape() {
  if (take("{")) {
    const char32_t code = hexadecimal(rest_.find('}'));
    expect("}");
    return code;
  }
  const char32_t code = hexadecimal(4);
  if (code < 0xD800 || code > 0xDBFF || !take("\\u")) return code;
  const char32_t low = hexadecimal(4);
  if (low < 0xDC00 || low > 0xDFFF) reject("has half of a surrogate pair");
  return 0x10000 + ((code - 0xD800) << 10U) + (low - 0xDC00);
}

CharSet Scanner::escape() {
  constexpr std::u32string_view kLetters = U"nrtfv0";
  constexpr std::u32string_view kControls(U"\n\r\t\f\v\0", kLetters.size());
  const char32_t letter = character();
  if (const auto named = class_named(letter)) return *named;
  if (letter == '0' && rest_.substr(0, 1).find_first_of("01234567") == 0)
    reject("uses an octal escape, which is not supported");
  if (const size_t i = kLetters.find(letter); i != kLetters.npos) return only(kControls[i]);
  if (letter == 'x') return only(hexadecimal(2));
  if (letter == 'u') return only(unicode_escape());
  if (letter == 'U') return only(hexadecimal(8));
  if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
    reject(fmt::format("uses \\{}, which is not supported", static_cast<char>(letter)));
  }
  return only(letter);
}

CharSet Scanner::bracketed_class(Budget& budget) {
  const auto member = [&] { return take("\\") ? escape() : only(character()); };
  const bool negated = take("^");
  std::vector<CharSet::Range> ranges;
  while (!take("]")) {
    if (rest_.starts_with("[:")) reject("uses a POSIX class, which is not supported");
    const CharSet low = member();
    budget.spend(8 * low.ranges().size());
    ranges.insert(ranges.end(), low.ranges().begin(), low.ranges().end());
    if (!is_one_character(low) || rest_.starts_with("-]") || !take("-")) continue;
    const CharSet high = member();
    if (!is_one_character(high) || high.ranges()[0].last < ranges.back().first) {
      reject("has a bad range");
    }
    ranges.back().last = high.ranges()[0].last;
  }
  const CharSet members(std::move(ranges));
  return negated ? ~members : members;
}

std::optional<Bounds> Scanner::quantifier() {
  if (take("*")) return Bounds{};
  if (take("+")) return Bounds{.least = 1};
  if (take("?")) return Bounds{.most = 1};
  if (!rest_.starts_with('{')) return std::nullopt;
  const size_t end = rest_.find_first_not_of("0123456789, ", 1);
  if (end == 1 || end == rest_.npos || rest_[end] != '}') return std::nullopt;

  const auto count = [&](std::string_view digits, uint32_t fallback) {
    if (trim(digits).empty()) return fallback;
    const std::optional<int32_t> number = parse_number<int32_t>(trim(digits));
    if (!number) reject("has a bad count of repeats");
    return static_cast<uint32_t>(*number);
  };
  const std::string_view counts = rest_.substr(1, end - 1);
  if (trim(counts).empty()) reject("has a bad count of repeats");
  const size_t comma = counts.find(',');
  const uint32_t least = count(counts.substr(0, comma), 0);
  const uint32_t most = comma == counts.npos ? least : count(counts.substr(comma + 1), kUnbounded);
  if (most < least) reject("has a bad count of repeats");
  skip(end + 1);
  return Bounds{least, most};
}

void Scanner::reject(std::string_view problem) const {
  isoline::reject("{} (after {} characters)", problem,
                  text::count_characters(text_.substr(0, text_.size() - rest_.size())));
}

}  // namespace isoline::grammar
