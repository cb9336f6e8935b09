#include "base/json.h"

#include <gmock/gmock.h>

#include "support/errors.h"

namespace isoline {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;

std::string refusal(std::string_view text, const JsonRules& rules = {}) {
  return test::error_of<InputError>([&] { parse_json(text, "the body", rules); });
}

TEST(ParseJson, BuildsWhatTheLibraryBuilds) {
  for (const char* text :
       {"null", " 7 ", "[]", "{}", R"("\ud83d\ude00\u0000")", "[-1, 18446744073709551615, 1e-3]",
        R"({"z": [1, {"y": {}, "x": [[], true]}], "": null, "a": {"z": 2}})",
        R"({"a": {"b": 1}, "c": 2, "a": [3]})"}) {
    EXPECT_EQ(to_text(parse_json(text, "")), Json::parse(text).dump());
  }
}

TEST(ParseJson, RefusesMalformedTextByItsSource) {
  for (const char* text : {"", "{", "[1,]", "{} {}", "NaN", "1e999", "\"\xFF\"", R"("\ud83d")"}) {
    EXPECT_THAT(refusal(text), StartsWith("the body is not valid JSON: ")) << text;
  }
  EXPECT_EQ(refusal({"{}\0{}", 5}), "the body is not valid JSON: byte 3 is NUL");
}

TEST(ParseJson, LimitsDepth) {
  const auto nested = [](size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_EQ(to_text(parse_json(nested(kMaxJsonDepth), "")), nested(kMaxJsonDepth));
  for (const size_t depth : {kMaxJsonDepth + 1, size_t{1'000'000}}) {
    EXPECT_EQ(refusal(nested(depth)), "the body is nested more than 128 levels deep");
  }
}

TEST(ParseJson, LimitsTheNumberOfValues) {
  EXPECT_EQ(parse_json("[1, 2]", "", {.max_values = 3}).size(), 2);
  EXPECT_EQ(refusal("[1, 2, 3]", {.max_values = 3}), "the body holds more than 3 JSON values");
}

TEST(ParseJson, CanRefuseAKeyRepeatedWithinOneObject) {
  const JsonRules strict{.allow_repeated_keys = false};
  EXPECT_EQ(parse_json(R"({"a": {"a": 1}, "b": {"a": 2}})", "", strict).size(), 2);
  EXPECT_EQ(refusal(R"([{"a": 1, "b": 2, "\u0061": 3}])", strict), "the body lists 'a' twice");
}

TEST(ParseJson, KeepsTheOrderOfAVocabularysWorthOfKeys) {
  std::string text = "{";
  for (int i = 150'000; i > 0; --i) text += fmt::format("\"{0}\":{0},", i);
  text.back() = '}';
  EXPECT_TRUE(to_text(parse_json(text, "")) == text);
}

TEST(ToText, ReplacesInvalidUtf8) { EXPECT_EQ(to_text("a\xFF"), "\"a\uFFFD\""); }

JsonFields fields(std::string_view text) { return {parse_json(text, ""), "config.json"}; }

TEST(JsonFields, NullCountsAsAbsent) {
  const JsonFields object = fields(R"({"a": null})");
  EXPECT_EQ(object.get("a", 5), 5);
  EXPECT_TRUE(object.is_null("a"));
  EXPECT_FALSE(object.is_null("b"));
  EXPECT_EQ(test::error_of([&] { object.require<bool>("a"); }), "config.json: 'a' is missing");
}

TEST(JsonFields, ReadsWholeNumbersHoweverTheyAreWritten) {
  EXPECT_THAT(fields(R"({"a": [2, 2.0, 1e3, -2147483648]})").list<int32_t>("a"),
              ElementsAre(2, 2, 1000, INT32_MIN));
}

TEST(JsonFields, ALoneValueIsAListOfOne) {
  EXPECT_THAT(fields(R"({"a": "x"})").list<std::string>("a"), ElementsAre("x"));
  EXPECT_THAT(fields("{}").list<std::string>("a"), ElementsAre());
}

template <typename T>
void expect_refused(std::string_view value, std::string_view problem) {
  const JsonFields object = fields(fmt::format(R"({{"a": {}}})", value));
  EXPECT_EQ(test::error_of<InputError>([&] { object.get<T>("a"); }),
            fmt::format("config.json: 'a' must be {}", problem));
}

TEST(JsonFields, SaysWhatAMistypedValueIsAndShouldBe) {
  expect_refused<bool>("1", "true or false, not 1");
  expect_refused<double>(R"("1")", R"(a number, not "1")");
  expect_refused<double>('"' + std::string(99, 'x') + '"', "a number, not a long string");
  expect_refused<std::string>("[]", "a string, not an array");
  expect_refused<JsonFields>("true", "an object, not true");
  expect_refused<int32_t>("2147483648", "a 32-bit integer, not 2147483648");
  expect_refused<int32_t>("1.5", "a 32-bit integer, not 1.5");
  expect_refused<int64_t>("9223372036854775808", "a 64-bit integer, not 9223372036854775808");
  expect_refused<size_t>("-1", "a non-negative integer, not -1");
  expect_refused<size_t>("1e300", "a non-negative integer, not 1e+300");
  EXPECT_EQ(test::error_of([] { fields("[]"); }),
            "config.json must be a JSON object, not an array");
}

TEST(JsonFields, ANestedObjectOutlivesItsParentAndKnowsItsPath) {
  const JsonFields inner = fields(R"({"a": [{}, {"b": [1, null]}]})").list<JsonFields>("a")[1];
  EXPECT_THAT([&] { inner.list<double>("b"); },
              ::testing::Throws<InputError>(::testing::Property(&InputError::field, "a[1].b[1]")));
}

}  // namespace
}  // namespace isoline
