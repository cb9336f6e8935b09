#include "text/grammar/matcher.h"

#include <algorithm>
#include <set>

#include "base/json.h"
#include "support/grammars.h"
#include "text/grammar/json_schema.h"

namespace isoline::grammar {
namespace {

using namespace test;

TokenTrie trie_of(const Texts& tokens) {
  return TokenTrie(std::vector<std::string_view>(tokens.begin(), tokens.end()));
}

bool has(const Matcher::Mask& mask, size_t token) {
  return (mask[token / 64] >> (token % 64) & 1U) != 0;
}

// Reads a text as the engine does, with a mask before each token.
void expect_to_follow(const GrammarPointer& grammar, const std::string& token, size_t times) {
  Texts tokens = all_texts({"a", "b", ","}, 3);
  tokens.push_back(token);
  const TokenTrie trie = trie_of(tokens);
  Matcher matcher(grammar);
  for (size_t i = 0; i < times; ++i) {
    ASSERT_TRUE(has(matcher.allowed_tokens(trie), tokens.size() - 1));
    ASSERT_TRUE(matcher.advance(token));
  }
  EXPECT_TRUE(matcher.can_end());
}

// The mask is found by other means than `advance`, which follows one token at a time.
TEST(Matcher, UniqueItemsAreMaskedWithoutDeadEnds) {
  Texts tokens = all_texts({"[", "]", ",", "1", "0", "\"", "a", " "}, 3);
  tokens.insert(tokens.end(), {"-", ".", "{", "}", ":", "true", "false", "t", "rue", R"("a","a")"});
  const TokenTrie trie = trie_of(tokens);
  std::mt19937 random(1);
  for (const char* items :
       {R"({"type": "boolean"})", R"({"type": "integer", "minimum": -1, "maximum": 1})",
        R"({"type": "string", "pattern": "^a{0,2}$"})", R"({"enum": [1, 1.0, 10, "a"]})",
        R"({"type": "array", "items": {"enum": [0, 1]}, "uniqueItems": true})",
        R"({"type": "object", "properties": {"a": {"enum": [0, 1]}}})"}) {
    const Json schema = Json::parse(fmt::format(
        R"({{"type": "array", "minItems": 2, "uniqueItems": true, "items": {}}})", items));
    const GrammarPointer grammar =
        build([&](Builder& builder) { return add_json_schema(builder, schema); });
    for (int round = 0; round < 10; ++round) {
      Matcher matcher(grammar);
      std::string text;
      while (!matcher.can_end()) {
        const Matcher::Mask mask = matcher.allowed_tokens(trie);
        Texts allowed;
        for (size_t token = 1; token < tokens.size(); ++token) {
          if (has(mask, token)) allowed.push_back(tokens[token]);
          if (round > 0) continue;
          ASSERT_EQ(Matcher(grammar).advance(text + tokens[token]), has(mask, token))
              << text << " " << tokens[token];
        }
        ASSERT_FALSE(allowed.empty()) << text;
        const std::string next = allowed[random() % allowed.size()];
        ASSERT_TRUE(matcher.advance(next)) << text << next;
        text += next;
      }
      const nlohmann::json list = nlohmann::json::parse(text);
      EXPECT_EQ(std::set<nlohmann::json>(list.begin(), list.end()).size(), list.size()) << text;
    }
  }
}

// Three rules that call each other freely, with the short texts of each worked out by definition.
class RandomGrammar {
 public:
  static constexpr size_t kLongest = 5;
  using Language = std::set<std::string>;

  explicit RandomGrammar(std::mt19937& random) {
    for (auto& rule : rules_) {
      rule.resize(1 + random() % 3);
      for (std::vector<Term>& branch : rule) {
        branch.resize(random() % 4);
        for (Term& term : branch) {
          term.symbol = random() % 5;
          if (random() % 3 != 0) continue;
          term.bounds.least = static_cast<uint32_t>(random() % 3);
          term.bounds.most = random() % 3 == 0
                                 ? kUnbounded
                                 : term.bounds.least + static_cast<uint32_t>(random() % 3);
        }
      }
    }
  }

  RuleId add_to(Builder& builder) const {
    const std::array symbols{builder.add_rule(), builder.add_rule(), builder.add_rule(),
                             builder.literal("a"), builder.literal("b")};
    for (size_t i = 0; i < rules_.size(); ++i) {
      for (const std::vector<Term>& branch : rules_[i]) {
        std::vector<RuleId> parts;
        for (const auto& [symbol, bounds] : branch) {
          const bool once = bounds.least == 1 && bounds.most == 1;
          parts.push_back(once ? symbols[symbol] : builder.repeat(symbols[symbol], bounds));
        }
        builder.add_branch(symbols[i], builder.sequence(parts));
      }
    }
    return symbols[0];
  }

  Language language() const {
    std::array<Language, 5> known{{{}, {}, {}, {"a"}, {"b"}}};
    for (std::array<Language, 5> before; before != known;) {
      before = known;
      for (size_t i = 0; i < rules_.size(); ++i) {
        for (const std::vector<Term>& branch : rules_[i]) {
          Language texts{""};
          for (const Term& term : branch)
            texts = followed_by(texts, known[term.symbol], term.bounds);
          known[i].merge(texts);
        }
      }
    }
    return known[0];
  }

 private:
  struct Term {
    size_t symbol = 0;
    Bounds bounds{1, 1};
  };

  static Language followed_by(Language heads, const Language& tails, Bounds bounds) {
    Language all;
    for (size_t count = 0; count <= std::min<size_t>(bounds.most, kLongest); ++count) {
      if (count >= bounds.least) all.insert(heads.begin(), heads.end());
      for (const std::string& head : std::exchange(heads, {})) {
        for (const std::string& tail : tails) {
          if (head.size() + tail.size() <= kLongest) heads.insert(head + tail);
        }
      }
    }
    return all;
  }

  std::array<std::vector<std::vector<Term>>, 3> rules_;
};

// These are left-recursive, ambiguous and full of repeats that may be empty.
TEST(Matcher, AcceptsWhatTheRulesDerive) {
  std::mt19937 random(1);
  const Texts texts = all_texts({"a", "b"}, RandomGrammar::kLongest);
  for (int round = 0; round < 200; ++round) {
    const RandomGrammar rules(random);
    const RandomGrammar::Language expected = rules.language();
    if (expected.empty()) continue;
    const auto grammar = build([&](Builder& builder) { return rules.add_to(builder); });
    for (const std::string& text : texts) {
      ASSERT_EQ(accepts(grammar, text), expected.contains(text)) << text << " in round " << round;
    }
  }
}

TEST(Matcher, TheMaskHoldsTheTokensThatAdvanceTakes) {
  Texts tokens = all_texts({"a", "b"}, 3);
  tokens.insert(tokens.end(), {"a", "ab", "ab", "é", "\xC3", "\xA9", "\xA9\x62", "aaaaa", "x"});
  tokens.insert(tokens.end(), {"\"", "a\"", "€🙂", std::string(16, 'x'), std::string(17, 'x')});
  const TokenTrie trie = trie_of(tokens);
  std::mt19937 random(1);
  for (const char* source :
       {"root ::= [aé]{0,30} 'b'", "root ::= [abé]{17,25}", "root ::= ([aé]{2,9} 'b'){3,12}",
        "root ::= root 'a' | root 'b' 'é' | 'b'", "root ::= ('a' | 'ab' | 'b'*)*",
        "root ::= ('a'? 'b'?){2,14} 'é'", "root ::= 'a' root 'b' | 'é'", "root ::= [ab] root?",
        R"(root ::= [^"]{0,19} '"' .{3})", R"(root ::= [^"]* '"')", "root ::= [^€]{0,19} 'b'"}) {
    const GrammarPointer grammar = ebnf(source);
    for (int round = 0; round < 6; ++round) {
      Matcher matcher(grammar);
      std::string text;
      while (matcher.can_continue() && text.size() < 36) {
        const Matcher::Mask mask = matcher.allowed_tokens(trie);
        Texts allowed;
        for (size_t id = 0; id < tokens.size(); ++id) {
          const bool expected = !tokens[id].empty() && Matcher(grammar).advance(text + tokens[id]);
          ASSERT_EQ(has(mask, id), expected) << source << " " << text << " " << tokens[id];
          if (expected) allowed.push_back(tokens[id]);
        }
        ASSERT_FALSE(allowed.empty()) << source << " " << text;
        const std::string& token = allowed[random() % allowed.size()];
        ASSERT_TRUE(matcher.advance(token));
        text += token;
      }
    }
  }
}

// Each count is a new set, and the literal gives each many transitions, so the past is dropped
// often.
TEST(Matcher, ForgettingThePastKeepsNestingAndCounts) {
  std::string letters;
  for (char letter = '0'; letter <= 'Z'; ++letter) letters += letter;
  Matcher matcher(ebnf("root ::= '(' root ')' | '[' root ']' | 'a'{0,60000} | '" + letters + "'"));
  const TokenTrie trie = trie_of({"aaaa", ")", "]"});
  ASSERT_TRUE(matcher.advance(repeated("([", 50)));
  for (int i = 0; i < 15'000; ++i) {
    ASSERT_EQ(matcher.allowed_tokens(trie)[0], 0b101U);
    ASSERT_TRUE(matcher.advance("aaaa"));
  }
  EXPECT_EQ(matcher.allowed_tokens(trie)[0], 0b100U);
  EXPECT_TRUE(matcher.advance(repeated("])", 50)));
  EXPECT_TRUE(matcher.can_end());
  EXPECT_FALSE(matcher.can_continue());
}

TEST(Matcher, FollowsLeftRecursionToAnyLength) {
  expect_to_follow(ebnf("root ::= root [ab] | ''"), "abab", 10'000);
}

TEST(Matcher, HopelessAmbiguityIsRefused) {
  Matcher matcher(ebnf("root ::= root root root | 'a' root 'b' | 'a'"));
  EXPECT_TRUE(is_refused([&] { matcher.advance(repeated("a", 5000)); }, "too complex"));
}

TEST(Matcher, FollowsRightRecursionToAnyLength) {
  expect_to_follow(ebnf("root ::= [ab] root | ''"), "abab", 10'000);
  expect_to_follow(ebnf("root ::= word (',' root)?  word ::= [ab] word?"), "ab,a", 10'000);
}

TEST(Matcher, FollowsARepeatWithinARepeatToAnyLength) {
  expect_to_follow(ebnf("root ::= ([ab]+ ','?)+"), "abab", 10'000);
  expect_to_follow(ebnf("root ::= .* .* 'b'"), "abab", 10'000);
}

TEST(Matcher, TheEdgesOfAHugeClassCountAsSteps) {
  std::vector<CharSet::Range> ranges;
  for (char32_t code = 0x800; code < 0xD000; code += 2) ranges.push_back({code, code});
  Matcher matcher(build([&](Builder& builder) {
    return builder.repeat(builder.character(CharSet(ranges) | CharSet::of("a")), {.most = 9999});
  }));
  EXPECT_TRUE(is_refused([&] { matcher.advance(repeated("a", 5000)); }, "too complex"));
}

TEST(Matcher, WhatMustBeRememberedIsBounded) {
  std::string letters;
  for (char letter = '('; letter <= '~'; ++letter) letters += letter == '\\' ? ' ' : letter;
  Matcher matcher(ebnf("root ::= 'a' root 'b' | '" + letters + "'"));
  const auto nest = [&] {
    for (int i = 0; i < 3000; ++i) matcher.advance(repeated("a", 100));
  };
  EXPECT_TRUE(is_refused(nest, "too many rules open"));
}

}  // namespace
}  // namespace isoline::grammar
