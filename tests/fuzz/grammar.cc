// A constraint of any kind, compiled and then followed along a text.

#include "base/json.h"
#include "fuzz/driver/input.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/matcher.h"
#include "text/grammar/regex.h"
#include "text/grammar/structural_tag.h"

namespace isoline::fuzz {
namespace {

using namespace grammar;

constexpr size_t kSteps = 100'000;  // Work that the budget misses then stands out as a timeout.
constexpr size_t kTokens = 48;

RuleId add(Builder& builder, const Input& input) {
  JsonStyle style;
  if (input.has("whitespace")) style.whitespace = input["whitespace"];
  if (input.has("compact")) style.whitespace.reset();
  if (input.has("schema")) {
    return add_json_schema(builder, parse_json(input["schema"], "schema"), style,
                           input.has("xml") ? Notation::kParameters : Notation::kValue);
  }
  if (input.has("tag")) return add_structural_tag(builder, input.fields("tag"), style);
  if (input.has("ebnf")) return add_ebnf(builder, input["ebnf"]);
  return builder.text(compile_regex(input["regex"], Match::kWhole, builder.budget()));
}

// Each byte is the token of its own number.
const std::vector<std::string>& vocabulary() {
  static const std::vector<std::string> kWords = [] {
    std::vector<std::string> words;
    for (int byte = 0; byte < 256; ++byte) words.emplace_back(1, static_cast<char>(byte));
    words.insert(words.end(), {"ab", "abc", "aaaaaaaa", "10", ".5", "\",", "\":", "\"}", "{\"", "é",
                               "\\u00", "null", "true", "</", "😀"});
    return words;
  }();
  return kWords;
}

// Takes the text's bytes where they are allowed, and else some other token.
std::string follow(Matcher& matcher, const std::string& wanted) {
  const std::vector<std::string>& words = vocabulary();
  static const TokenTrie kTrie(std::vector<std::string_view>(words.begin(), words.end()));
  std::string text;
  for (size_t i = 0; i < kTokens && matcher.can_continue(); ++i) {
    if (i >= wanted.size() && matcher.can_end()) break;
    const Matcher::Mask mask = matcher.allowed_tokens(kTrie);
    size_t token = i < wanted.size() ? static_cast<uint8_t>(wanted[i]) : i * 89 % words.size();
    for (size_t tried = 0; (mask[token / 64] >> token % 64 & 1U) == 0; ++tried) {
      check(tried < words.size(), "some token can go on");
      check(!matcher.advance(words[token]), "what the mask forbids is refused");
      token = (token + 100) % words.size();  // Their number is prime.
    }
    check(matcher.advance(words[token]), "what the mask allows is taken");
    text += words[token];
  }
  check(matcher.can_continue() || matcher.can_end(), "there is no dead end");
  return text;
}

bool is_json(const std::string& text) {
  try {
    return !Json::parse(text).is_discarded();
  } catch (const Json::out_of_range&) {
    return true;  // A number beyond a double.
  } catch (const Json::parse_error&) {
    return false;
  }
}

}  // namespace

void run(const Input& input) {
  as_a_request([&] {
    Builder builder;
    builder.budget().spend(kCompileSteps - kSteps);
    Matcher matcher(builder.finish(add(builder, input)));
    const std::string text = follow(matcher, input["text"]);
    if (input.has("schema") && !input.has("xml") && !input.has("whitespace") && matcher.can_end())
      check(is_json(text), "a schema's match is JSON: " + text);
  });
}

}  // namespace isoline::fuzz
