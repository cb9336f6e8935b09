#include "text/grammar/scanner.h"

#include <cctype>

#include "base/error.h"
#include "base/strings.h"
#include "text/grammar/char_classes.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

CharSet only(char32_t code) { return {{code, code}}; }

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

char32_t Scanner::braced_hexadecimal() {
  const char32_t code = hexadecimal(rest_.find('}'));
  expect("}");
  return code;
}

char32_t Scanner::unicode_escape() {
  if (take("{")) return braced_hexadecimal();
  const char32_t code = hexadecimal(4);
  if (code < 0xD800 || code > 0xDBFF || !take("\\u")) return code;
  const char32_t low = hexadecimal(4);
  if (low < 0xDC00 || low > 0xDFFF) reject("has half of a surrogate pair");
  return 0x10000 + ((code - 0xD800) << 10U) + (low - 0xDC00);
}

CharSet Scanner::property(Budget& budget) {
  constexpr size_t kLongestName = 64;
  const bool is_braced = take("{");
  const bool negated = is_braced && take("^");
  const std::string_view name = rest_.substr(0, is_braced ? rest_.find('}') : 1);
  const auto set = name.size() <= kLongestName ? unicode_class(name, budget) : std::nullopt;
  if (!set) reject("names a Unicode property that is not known");
  skip(name.size());
  if (is_braced) expect("}");
  return negated ? ~*set : *set;
}

CharSet Scanner::escape(Budget& budget) {
  constexpr std::u32string_view kLetters = U"nrtfv0";
  constexpr std::u32string_view kControls(U"\n\r\t\f\v\0", kLetters.size());
  const char32_t letter = character();
  if (const auto named = escaped_class(letter)) return *named;
  if (letter == 'p') return property(budget);
  if (letter == 'P') return ~property(budget);
  if (letter == '0' && rest_.substr(0, 1).find_first_of("01234567") == 0)
    reject("uses an octal escape, which is not supported");
  if (const size_t i = kLetters.find(letter); i != kLetters.npos) return only(kControls[i]);
  if (letter == 'x') return only(take("{") ? braced_hexadecimal() : hexadecimal(2));
  if (letter == 'u') return only(unicode_escape());
  if (letter == 'U') return only(hexadecimal(8));
  if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
    reject(fmt::format("uses \\{}, which is not supported", static_cast<char>(letter)));
  }
  return only(letter);
}

CharSet Scanner::class_member(Budget& budget) {
  if (take("\\b")) return only('\b');
  if (take("\\")) return escape(budget);
  const std::string_view name = rest_.substr(0, 10).substr(0, rest_.substr(0, 10).find(":]"));
  const auto named = name.starts_with("[:") ? posix_class(name.substr(2)) : std::nullopt;
  if (!named) return only(character());
  skip(name.size());
  expect(":]");
  return *named;
}

// A ] that comes first is a member in Python and PCRE, and closes the class in ECMA-262, where [^]
// is any character. The next bracket shows which of the two readings is balanced.
bool Scanner::take_leading_bracket() {
  if (!rest_.starts_with(']')) return false;
  for (size_t i = 1, opened = 0; i < rest_.size(); i += rest_[i] == '\\' ? 2 : 1) {
    if (rest_[i] == '[') ++opened;
    if (rest_[i] != ']') continue;
    if (opened > 0 || rest_.starts_with("]-"))
      reject(R"(starts a class with ], which is ambiguous; write \] or [\s\S])");
    return take("]");
  }
  return false;
}

CharSet Scanner::bracketed_class(Budget& budget, ClassSyntax syntax) {
  const bool negated = take("^");
  std::vector<CharSet::Range> ranges;
  if (syntax.may_start_with_bracket && take_leading_bracket()) ranges.push_back({']', ']'});
  while (!take("]")) {
    if (rest_.starts_with("[:^")) reject("uses a negated POSIX class, which is not supported");
    const CharSet low = class_member(budget);
    budget.spend(8 * low.ranges().size());
    ranges.insert(ranges.end(), low.ranges().begin(), low.ranges().end());
    if (!low.is_one_character() || rest_.starts_with("-]") || !take("-")) continue;
    const CharSet high = class_member(budget);
    if (!high.is_one_character() || high.ranges()[0].last < ranges.back().first) {
      reject("has a bad range");
    }
    ranges.back().last = high.ranges()[0].last;
  }
  CharSet members(std::move(ranges));
  if (syntax.ignores_case) members = with_both_cases(members, budget);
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
