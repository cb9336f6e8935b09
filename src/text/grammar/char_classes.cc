#include "text/grammar/char_classes.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <map>
#include <mutex>

#include "base/strings.h"
#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

// As PCRE2 spells it, which knows general categories only by their short names.
std::string property_name(std::string_view given) {
  static const std::map<std::string_view, std::string_view> kShort = [] {
    std::map<std::string_view, std::string_view> names;
    for (const std::string_view entry :
         split("letter:l casedletter:lc uppercaseletter:lu lowercaseletter:ll titlecaseletter:lt "
               "modifierletter:lm otherletter:lo mark:m nonspacingmark:mn spacingmark:mc "
               "enclosingmark:me number:n decimalnumber:nd letternumber:nl othernumber:no "
               "punctuation:p connectorpunctuation:pc dashpunctuation:pd openpunctuation:ps "
               "closepunctuation:pe initialpunctuation:pi finalpunctuation:pf otherpunctuation:po "
               "symbol:s mathsymbol:sm currencysymbol:sc modifiersymbol:sk othersymbol:so "
               "separator:z spaceseparator:zs lineseparator:zl paragraphseparator:zp other:c "
               "control:cc format:cf surrogate:cs privateuse:co unassigned:cn",
               " ")) {
      names[entry.substr(0, entry.find(':'))] = entry.substr(entry.find(':') + 1);
    }
    return names;
  }();
  std::string name = ascii_lower(given);
  std::erase_if(name, [](char c) { return c == '_' || c == '-' || c == ' '; });
  if (name.starts_with("gc=") || name.starts_with("generalcategory="))
    name.erase(0, name.find('=') + 1);
  return kShort.contains(name) ? std::string(kShort.at(name)) : name;
}

// PCRE2 has the tables, and tells of them only by matching.
CharSet characters_matching(const text::Pattern& pattern) {
  std::string all;
  for (char32_t code = 0; code <= kLastCharacter; ++code) {
    if (code < 0xD800 || code > 0xDFFF) all += text::to_utf8(code);
  }
  std::vector<CharSet::Range> ranges;
  pattern.cut(all, [&](std::string_view run, bool matched) {
    if (matched)
      ranges.push_back({text::first_character(run).code, text::last_character(run).code});
  });
  return CharSet(std::move(ranges));
}

}  // namespace

// As in ECMA-262, which JSON Schema's patterns follow.
std::optional<CharSet> escaped_class(char32_t letter) {
  switch (letter) {
    case 'd': return CharSet{{'0', '9'}};
    case 'w': return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return CharSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                     {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                     {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    case 'D':
    case 'W':
    case 'S': return ~*escaped_class(letter - 'A' + 'a');
    default: return std::nullopt;
  }
}

std::optional<CharSet> posix_class(std::string_view name) {
  static const std::map<std::string_view, CharSet> kClasses{
      {"alnum", {{'0', '9'}, {'A', 'Z'}, {'a', 'z'}}},
      {"alpha", {{'A', 'Z'}, {'a', 'z'}}},
      {"ascii", {{0, 0x7F}}},
      {"blank", CharSet::of(" \t")},
      {"cntrl", {{0, 0x1F}, {0x7F, 0x7F}}},
      {"digit", {{'0', '9'}}},
      {"graph", {{'!', '~'}}},
      {"lower", {{'a', 'z'}}},
      {"print", {{' ', '~'}}},
      {"punct", {{'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}}},
      {"space", CharSet::of(kAsciiSpace)},
      {"upper", {{'A', 'Z'}}},
      {"word", *escaped_class('w')},
      {"xdigit", {{'0', '9'}, {'A', 'F'}, {'a', 'f'}}}};
  const auto found = kClasses.find(name);
  return found != kClasses.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<CharSet> unicode_class(std::string_view name, Budget& budget) {
  constexpr size_t kSteps = 50'000;  // Cached or not, so that one request cannot help another.
  budget.spend(kSteps);
  const std::string property = property_name(name);
  if (property.find_first_not_of("abcdefghijklmnopqrstuvwxyz=") != property.npos)
    return std::nullopt;

  static std::mutex mutex;
  static std::map<std::string, CharSet> cache;
  const std::lock_guard lock(mutex);
  if (!cache.contains(property)) {
    std::optional<text::Pattern> pattern;
    try {
      pattern = text::Pattern::regex(fmt::format(R"(\p{{{}}}+)", property));
    } catch (const Error&) {
      return std::nullopt;
    }
    cache[property] = characters_matching(*pattern);
  }
  return cache[property];
}

CharSet with_both_cases(const CharSet& set, Budget& budget) {
  // Only the pairs that map to each other, since engines differ on the likes of the Kelvin sign.
  static const std::map<char32_t, char32_t> kOtherCase = [] {
    std::map<char32_t, char32_t> pairs;
    for (int32_t upper = 0; upper < 0x20000; ++upper) {
      const int32_t lower = utf8proc_tolower(upper);
      if (lower == upper || utf8proc_toupper(lower) != upper) continue;
      pairs.insert({{upper, lower}, {lower, upper}});
    }
    return pairs;
  }();
  std::vector<CharSet::Range> ranges = set.ranges();
  for (const auto [first, last] : set.ranges()) {
    for (auto at = kOtherCase.lower_bound(first); at != kOtherCase.upper_bound(last); ++at)
      ranges.push_back({at->second, at->second});
  }
  budget.spend(ranges.size());
  return CharSet(std::move(ranges));
}

}  // namespace isoline::grammar
