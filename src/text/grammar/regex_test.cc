#include "text/grammar/regex.h"

#include <regex>

#include "base/strings.h"
#include "support/grammars.h"
#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

using namespace test;

Automaton compile(std::string_view pattern, Match match = Match::kWhole) {
  Budget budget(kCompileSteps);
  return compile_regex(pattern, match, budget);
}

std::string random_pattern(std::mt19937& random, int depth) {
  static const Texts kAtoms{"a", "b", "1", ".", "[ab]", "[^a]", "[0-a]", "\\d", "\\D", "\\x61"};
  static const Texts kCounts{"", "", "", "?", "{2}", "{0,2}", "{0}", "*", "+", "{2,}", "+?"};
  std::string pattern;
  for (size_t left = 1 + random() % 3; left > 0; --left) {
    const size_t kind = random() % 12;
    if (kind < 2) {
      pattern += "^$"[kind];
    } else if (kind < 5 && depth > 0) {
      // Loops within loops would take the backtracking reference for ever.
      pattern += "(" + random_pattern(random, depth - 1) + "|";
      pattern += random_pattern(random, depth - 1) + ")";
      pattern += kCounts[random() % (depth == 1 ? kCounts.size() : 5)];
    } else {
      pattern += kAtoms[random() % kAtoms.size()];
      pattern += kCounts[random() % (depth > 0 ? kCounts.size() : 7)];
    }
  }
  return pattern;
}

TEST(Regex, AgreesWithTheStandardLibrary) {
  std::mt19937 random(1);
  const Texts texts = all_texts({"a", "b", "1"}, 4);
  for (int round = 0; round < 400; ++round) {
    std::string pattern = random_pattern(random, 1 + round % 2);
    if (round % 5 == 0) {
      pattern.insert(0, (round % 10 == 0 ? "^(?=" : "^(?!") + random_pattern(random, 0) + ")");
    }
    const std::regex reference(pattern);
    const Automaton whole = compile(pattern);
    const Automaton anywhere = compile(pattern, Match::kAnywhere);
    for (const std::string& text : texts) {
      ASSERT_EQ(whole.accepts(text), std::regex_match(text, reference)) << pattern << " " << text;
      ASSERT_EQ(anywhere.accepts(text), std::regex_search(text, reference))
          << pattern << " " << text;
    }
  }
}

std::string random_lookarounds(std::mt19937& random, int depth) {
  static const Texts kBehind{"(?<=a)", "(?<!b)", "(?<=[ab] )", "(?<!^a|1)", "\\b", "\\B"};
  std::string pattern;
  for (size_t left = 1 + random() % 3; left > 0; --left) {
    const size_t kind = random() % 6;
    if (kind == 0) {
      pattern += kBehind[random() % kBehind.size()];
    } else if (kind < 4 && depth > 0) {
      pattern += std::array{"(?=", "(?!", "(?:"}[kind - 1] + random_lookarounds(random, depth - 1);
      pattern += kind == 3 ? "|.)*" : ")";
    } else {
      pattern += random_pattern(random, 0);
    }
  }
  return pattern;
}

TEST(Regex, LookaroundsAgreeWithPcre) {
  std::mt19937 random(1);
  const Texts texts = all_texts({"a", "b", "1", " "}, 4);
  for (int round = 0; round < 400; ++round) {
    const std::string pattern = random_lookarounds(random, 1 + round % 2);
    // Tokenizers have no use for \b, so Pattern refuses it.
    const std::string spelled =
        replace_all(replace_all(pattern, "\\b", "(?:(?<=[ab1])(?![ab1])|(?<![ab1])(?=[ab1]))"),
                    "\\B", "(?:(?<=[ab1])(?=[ab1])|(?<![ab1])(?![ab1]))");
    for (const Match match : {Match::kWhole, Match::kAnywhere}) {
      const Automaton ours = compile(pattern, match);
      const auto reference =
          text::Pattern::regex(match == Match::kWhole ? "^(?:" + spelled + ")$" : spelled);
      for (const std::string& text : std::span(texts).subspan(1)) {
        bool matches = false;
        reference.cut(text, [&](std::string_view, bool matched) { matches |= matched; });
        ASSERT_EQ(ours.accepts(text), matches) << pattern << " '" << text << "'";
      }
    }
  }
}

TEST(Regex, FlagsAndNamedClasses) {
  for (const auto& [pattern, good, bad] : std::vector<std::array<std::string, 3>>{
           {R"(\p{L}+\pN)", "aé你٣", "a!1"},
           {R"(\p{Script=Greek}\P{Lowercase_Letter})", "αΩ", "aΩ"},
           {R"([\p{Extended_Pictographic}[:digit:]]+)", "😀1", "a"},
           {"(?i)é[^k][a-c]", "ÉxB", "éKb"},
           {"(?i:a)b(?i)c", "AbC", "ABc"},
           {"(?i)a(?-i)b", "Ab", "AB"},
           {"(?s).(?-s:.)", "\na", "\n\n"},
           {R"(\[[^]]*\])", "[abc]", "[a]]"},
           {"[]a]+", "]a", "b"},
           {R"([^]*\])", "a\n]]", "a"},
           {"(?m)a$\n?^b", "a\nb", "ab"},
           {"(?x) a + # Any number.\n \\ b", "aa b", "aab"}}) {
    EXPECT_TRUE(compile(pattern).accepts(good)) << pattern;
    EXPECT_FALSE(compile(pattern).accepts(bad)) << pattern;
  }
}

TEST(Regex, EscapesNameWholeCharacters) {
  for (const char* pattern :
       {"😀", R"(\ud83d\ude00)", R"(\u{1F600})", R"(\U0001f600)", ".", "\\S"}) {
    EXPECT_TRUE(compile(pattern).accepts("😀")) << pattern;
    EXPECT_FALSE(compile(pattern).accepts("\n")) << pattern;
  }
}

TEST(Regex, WhatCannotBeEnforcedIsRefusedWithItsPlace) {
  for (const auto& [pattern, words] : std::vector<std::pair<std::string, std::string>>{
           {R"((a)\1)", R"(uses \1, which is not supported (after 5 characters))"},
           {R"(\p{Elvish})", "Unicode property"},
           {"(?<!a(?=b))b", "inside a lookbehind"},
           {"(?>a)", "flag"},
           {"a*+", "nothing to repeat"},
           {"a{3,2}", "bad count"},
           {"a{99999999999}", "bad count"},
           {"[b-a]", "bad range"},
           {"[[:^alpha:]]", "POSIX"},
           {"[^][a]", "ambiguous"},
           {"[]-a]", "ambiguous"},
           {"[a", "ends too soon"},
           {"(a", "lacks a ')'"},
           {"a)", "closes nothing"},
           {R"(\u{110000})", "hexadecimal"},
           {repeated("(", 10'000), "nests over"},
           {"(a{9999}){9999}", "too complex"}}) {
    EXPECT_TRUE(is_refused([&] { compile(pattern); }, words));
  }
}

TEST(CharacterClass, AClassHoldsItsCharactersAndNoOthers) {
  std::vector<char32_t> codes;
  for (const char32_t edge : {0x2, 0x80, 0xC0, 0x800, 0x1000, 0x1040, 0xD7FE, 0xE002, 0x10000,
                              0x11000, 0x40000, 0x41040, 0x10FFFE}) {
    codes.insert(codes.end(), {edge - 2, edge - 1, edge, edge + 1});
  }
  for (const char32_t first : codes) {
    for (const char32_t last : codes) {
      if (first > last) continue;
      const auto range =
          build([&](Builder& builder) { return builder.character({{first, last}}); });
      for (const char32_t code : codes) {
        ASSERT_EQ(accepts(range, text::to_utf8(code)), first <= code && code <= last)
            << uint32_t{first} << " " << uint32_t{code} << " " << uint32_t{last};
      }
    }
  }
}

TEST(CharacterClass, NoClassHoldsABadSequence) {
  expect_language(ebnf("root ::= ."), {"\xF4\x8F\xBF\xBF"},
                  {"\x80", "\xC0\x80", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                   "\xF4\x90\x80\x80", "\xE4\xBD"});
}

TEST(Regex, WorkThatAddsNoStateStillCounts) {
  for (const std::string& pattern :
       {"(" + repeated("a{0}", 10'000) + "){100000}", repeated("|", 600'000),
        std::string("((?i){2000000000}){100000}"), "[" + repeated("\\S", 200'000) + "]",
        "(?<" + repeated("n", kCompileSteps) + ">a)"}) {
    EXPECT_TRUE(is_refused([&] { compile(pattern); }, "too complex"));
  }
}

TEST(Automaton, ChoicesInTheWorstOrderAreRefused) {
  Texts choices;
  for (char32_t code = 0x30000; code > 0x10000; --code) choices.push_back(text::to_utf8(code));
  Budget budget(kCompileSteps);
  EXPECT_TRUE(is_refused([&] { Automaton::one_of(choices, budget); }, "too complex"));
}

}  // namespace
}  // namespace isoline::grammar
