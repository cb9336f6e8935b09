#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "support/errors.h"
#include "text/grammar/builder.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/matcher.h"

namespace isoline::test {

using GrammarPointer = std::shared_ptr<const grammar::Grammar>;
using Texts = std::vector<std::string>;

inline GrammarPointer build(const std::function<grammar::RuleId(grammar::Builder&)>& add) {
  grammar::Builder builder;
  return builder.finish(add(builder));
}

inline GrammarPointer ebnf(std::string_view source) {
  return build([&](grammar::Builder& builder) { return grammar::add_ebnf(builder, source); });
}

inline bool accepts(const GrammarPointer& grammar, std::string_view text) {
  grammar::Matcher matcher(grammar);
  return matcher.advance(text) && matcher.can_end();
}

inline void expect_language(const GrammarPointer& grammar, const Texts& good, const Texts& bad) {
  for (const std::string& text : good) EXPECT_TRUE(accepts(grammar, text)) << text;
  for (const std::string& text : bad) EXPECT_FALSE(accepts(grammar, text)) << text;
}

inline testing::AssertionResult is_refused(const std::function<void()>& action,
                                           std::string_view words) {
  const std::string message = error_of<InputError>(action);
  if (message.find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << message << "' lacks '" << words << "'";
}

inline std::string repeated(std::string_view text, size_t times) {
  std::string all;
  for (size_t i = 0; i < times; ++i) all += text;
  return all;
}

// Every text of at most `longest` of these letters.
inline Texts all_texts(const Texts& letters, size_t longest) {
  Texts texts{""};
  for (size_t length = 0, done = 0; length < longest; ++length) {
    for (const size_t end = texts.size(); done < end; ++done) {
      for (const std::string& letter : letters) texts.push_back(texts[done] + letter);
    }
  }
  return texts;
}

// A match, made of `phrases` and of single bytes where none fits. Throws an Error at a dead end.
inline std::string random_match(const GrammarPointer& grammar, const Texts& phrases,
                                std::mt19937& random) {
  grammar::Matcher matcher(grammar);
  std::string text;
  while (!matcher.can_end() || (matcher.can_continue() && random() % 4 != 0)) {
    if (!matcher.can_continue() || text.size() > 100'000) fail("a dead end after {:.200}", text);
    std::string next = phrases[random() % phrases.size()];
    for (int tries = 0; !matcher.advance(next); ++tries) {
      next = tries < 10 ? phrases[random() % phrases.size()]
                        : std::string(1, static_cast<char>(random()));
    }
    text += next;
  }
  return text;
}

}  // namespace isoline::test
