#include "text/grammar/json_strings.h"

#include "text/grammar/regex.h"

namespace isoline::grammar {

RuleId JsonStrings::quoted(const Automaton& texts, Bounds length) {
  const RuleId quote = builder_.literal("\"");
  const auto speller = [&](const CharSet& set) { return spell(set); };
  return builder_.sequence({quote, builder_.text(texts, length, speller), quote});
}

RuleId JsonStrings::spell(const CharSet& set) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  constexpr std::string_view kBeyondAscii =
      R"(\\u(00[89a-fA-F][\da-fA-F]|0[1-9a-fA-F][\da-fA-F]{2}|[1-9a-cA-CefEF][\da-fA-F]{3})"
      R"(|[dD][0-7][\da-fA-F]{2}|[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}))";
  if (const auto known = spellings_.find(set); known != spellings_.end()) return known->second;

  const CharSet needs_escape = CharSet{{0, 0x1F}} | CharSet::of("\"\\");
  std::vector<std::string> escapes;
  for (char c = 0; c <= '\\'; ++c) {
    if (!needs_escape.contains(c) || !set.contains(c)) continue;
    const size_t letter = kEscaped.find(c);
    escapes.push_back(letter != std::string_view::npos ? fmt::format("\\{}", kLetters[letter])
                                                       : fmt::format("\\u{:04x}", int{c}));
  }
  std::vector<RuleId> ways{builder_.character(set & ~needs_escape)};
  Budget& budget = builder_.budget();
  if (!escapes.empty()) ways.push_back(builder_.text(Automaton::one_of(escapes, budget)));
  if ((~set & CharSet{{0x80, kLastCharacter}}).empty()) {
    if (!unicode_escape_) {
      unicode_escape_ = builder_.text(compile_regex(kBeyondAscii, Match::kWhole, budget));
    }
    ways.push_back(*unicode_escape_);
  }
  return spellings_[set] = builder_.choice(ways);
}

// The regular expressions that ECMA-262 and Python both take, with up to three levels of groups.
static std::string pattern_of_patterns() {
  std::string ranges;
  for (const auto& [first, last] : {std::pair('0', '9'), {'a', 'z'}, {'A', 'Z'}}) {
    for (char low = first; low <= last; ++low) ranges += fmt::format("|{0}-[{0}-{1}]", low, last);
  }
  std::string counts = R"(\d{1,3},?|\d,[1-9]\d{1,2}|\d\d,[1-9]\d\d)";
  for (char low = '0'; low <= '9'; ++low) {
    counts += fmt::format("|{0},[{0}-9]", low);
    if (low < '9') counts += fmt::format(R"(|{}\d,[{}-9]\d)", low, static_cast<char>(low + 1));
  }
  const std::string escape = R"(\\[dDsSwWnrt\\^$.|?*+()[\]{}/-])";
  const std::string set = R"(\[\^?([^\\\][^-]|)" + escape + ranges + R"()+-?\])";
  const std::string quantifier = R"((([*+?]|\{()" + counts + R"()\})\??)?)";
  std::string pattern;
  for (int level = 0; level <= 3; ++level) {
    const std::string group = level == 0 ? "" : R"(|\((\?:)?)" + pattern + R"(\))";
    pattern = fmt::format(R"((([^\\^$|?*+()[\]{{}}]|{}|{}{}){}|[$^|]|\\[bB])*)", escape, set, group,
                          quantifier);
  }
  return pattern;
}

std::optional<std::string> format_pattern(std::string_view format) {
  static const auto kPatterns = [] {
    const std::string leap_year =
        R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
    const std::string date = R"(((000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})-)"
                             R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
                             R"(|(0[13578]|1[02])-31)|)" +
                             leap_year + "-02-29)";
    const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
    const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    const std::string label = R"([a-zA-Z\d]([a-zA-Z\d-]{0,29}[a-zA-Z\d])?)";
    const std::string host = "(" + label + R"(\.){0,5})" + label;
    const std::string email = R"([\w%+-]+(\.[\w%+-]+)*@()" + label + R"(\.){1,5}[a-zA-Z]{2,24})";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string hex = R"([\da-fA-F])";
    const std::string group = hex + "{1,4}";
    std::string ipv6 = "(" + group + ":){7}" + group;
    for (int before = 0; before <= 7; ++before) {
      const std::string head = fmt::format("({0}:){{{1}}}{0}", group, before - 1);
      const std::string tail = fmt::format("(({0}:){{0,{1}}}{0})?", group, 6 - before);
      ipv6 += "|" + (before > 0 ? head : "") + "::" + (before < 7 ? tail : "");
    }
    const std::string part = R"(([\w.~!$&'()*+,;=@-]|%)" + hex + "{2})";
    const std::string path = "(/(" + part + "|:)*)*";
    const std::string ending = R"((\?()" + part + "|[:/?])*)?(#(" + part + "|[:/?])*)?";
    const std::string uri =
        R"([a-zA-Z][a-zA-Z\d+.-]*:(//([\w.-]+(:\d{1,5})?)?|()" + part + "|:)+)" + path + ending;
    const std::string reference = uri + "|(/?" + part + "+" + path + "|/)?" + ending;
    const std::string pointer = "(/([^~/]|~[01])*)*";
    const std::string base64 = R"(([A-Za-z\d+/]{4})*([A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?)";
    const std::string uuid = fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", hex);

    std::map<std::string, std::string, std::less<>> patterns{
        {"date", date},
        {"time", time},
        {"date-time", date + "T" + time},
        {"duration",
         R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + R"(|\d+W))"},
        {"email", email},
        {"idn-email", email},
        {"hostname", host},
        {"idn-hostname", host},
        {"ipv4", "(" + octet + R"(\.){3})" + octet},
        {"ipv6", ipv6},
        {"uuid", uuid},
        {"uri", uri},
        {"url", uri},
        {"iri", uri},
        {"uri-reference", reference},
        {"iri-reference", reference},
        {"uri-template", "(" + part + R"(|[:/?#]|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*)"},
        {"regex", pattern_of_patterns()},
        {"json-pointer", pointer},
        {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"},
        {"byte", base64},
    };
    for (int version = 1; version <= 8; ++version) {  // pydantic's.
      patterns[fmt::format("uuid{}", version)] =
          fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89ab]{0}{{3}}-{0}{{12}}", hex, version);
    }
    return patterns;
  }();
  const auto found = kPatterns.find(format);
  return found != kPatterns.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace isoline::grammar
