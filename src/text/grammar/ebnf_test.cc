#include "text/grammar/ebnf.h"

#include "support/grammars.h"

namespace isoline::grammar {
namespace {

using namespace test;

TEST(Ebnf, ReadsGbnf) {
  expect_language(ebnf(R"x(# Sums.
                           root ::= term ("+" term)*
                           term ::= [0-9]{1,2} | "(" root ")"  # Nested.
                                  | a-name
                           a-name ::= "\u00e9" [^a-z\]]?)x"),
                  {"1", "12+(3+é)", "é你"}, {"", "123", "1+", "(1", "éa", "é]"});
}

TEST(Ebnf, ReadsLark) {
  expect_language(ebnf(R"(?start: "SELECT " column ["," column] -> select  // Or two.
                          column: CNAME | /\d+\/\d/
                          %import common.CNAME)"),
                  {"SELECT a_1", "SELECT a,12/3"}, {"SELECT 1", "SELECT a,b,c"});
}

TEST(Ebnf, LarkBeginsAtStartEvenBesideARoot) {
  expect_language(ebnf("start: root 'ed'\nroot: 'walk'"), {"walked"}, {"walk"});
}

TEST(Ebnf, LarkKeepsABackslashThatEscapesNothing) {
  expect_language(ebnf(R"x(start: "\(\"\\\)")x"), {R"x(\("\\))x"}, {R"x(("\))x"});
}

TEST(Ebnf, ABranchThatCannotEndIsNeverEntered) {
  Matcher matcher(ebnf(R"(root ::= "a" loop | "b"  loop ::= "c" loop)"));
  EXPECT_FALSE(matcher.advance("a"));
  EXPECT_TRUE(matcher.advance("b"));
}

TEST(Ebnf, FaultsAreRefusedByName) {
  for (const auto& [source, words] : std::vector<std::pair<std::string, std::string>>{
           {"", "does not define the rule 'start'"},
           {"root ::= other", "does not define the rule 'other'"},
           {"root ::= 'a' root ::= 'b'", "defines 'root' twice"},
           {"root ::= root", "cannot be satisfied"},
           {"root ::= 'a' @", "means nothing here (after 13 characters)"},
           {"root ::= 'a", "ends too soon"},
           {R"(root ::= "\d")", "class inside a string"},
           {R"(root ::= "\p{Zs}")", "class inside a string"},
           {R"(root ::= "\P{Any}")", "class inside a string"},
           {"root ::= " + repeated("(", 10'000), "nests over"},
           {"start: 'a'i", "flag"},
           {"start: 'a'\n%ignore ' '", "%ignore"},
           {"start: X\n%import common.X", "imports X"}}) {
    EXPECT_TRUE(is_refused([&] { ebnf(source); }, words));
  }
}

TEST(Ebnf, EscapesAndCountsThatWouldBeMisreadAreRefused) {
  EXPECT_TRUE(is_refused([] { ebnf(R"(root ::= "\udc00")"); }, "surrogate"));
  EXPECT_TRUE(is_refused([] { ebnf(R"(start: /\012/)"); }, "octal"));
  EXPECT_TRUE(is_refused([] { ebnf("start: /a{ }/"); }, "bad count"));
}

}  // namespace
}  // namespace isoline::grammar
