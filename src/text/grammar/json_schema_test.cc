#include "text/grammar/json_schema.h"

#include "base/json.h"
#include "support/grammars.h"
#include "text/grammar/structural_tag.h"

namespace isoline::grammar {
namespace {

using namespace test;

GrammarPointer schema(std::string_view text, const JsonStyle& style = {}) {
  return build(
      [&](Builder& builder) { return add_json_schema(builder, parse_json(text, "it"), style); });
}

// Random walks also show that there is no dead end, and that all that is written is JSON.
void expect_values(std::string_view text, const Texts& good, const Texts& bad) {
  SCOPED_TRACE(text);
  const GrammarPointer grammar = schema(text);
  expect_language(grammar, good, bad);
  std::mt19937 random(1);
  for (int round = 0; round < 10; ++round) {
    const std::string value =
        random_match(grammar, {"\"", "]", "}", ",", "a", "b", "1", "\\", "@", "."}, random);
    EXPECT_TRUE(Json::accept(value)) << value;
  }
}

// Copies of `item` between commas, with each @ replaced by the copy's number.
std::string numbered(std::string_view item, size_t count) {
  std::string all;
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) all += ',';
    for (const char c : item) all += c == '@' ? std::to_string(i) : std::string(1, c);
  }
  return all;
}

TEST(JsonSchema, TypesAndConstants) {
  expect_values("true", {"null", "1.5", R"([{"a": [true]}, "b"])"}, {"", "[1,]", "{a:1}", " 1"});
  expect_values(R"({"type": ["integer", "null"]})", {"-3", "null"}, {"1.5", "true", R"("1")"});
  expect_values(R"({"const": {"a": [1]}})", {R"({"a":[1]})"}, {"{}"});
  expect_values(R"({"enum": ["a\"", "long", 1, 7, null], "maxLength": 2, "minimum": 2})",
                {R"("a\"")", "7", "null"}, {R"("long")", "1"});
  expect_values(R"({"enum": [1, 1.5, "a"], "type": "integer"})", {"1"}, {"1.5", R"("a")"});
}

TEST(JsonSchema, Numbers) {
  expect_values(R"({"type": "number", "exclusiveMinimum": 0, "maximum": 1e2})", {"0.001", "100.0"},
                {"0", "-0.0", "100.01", "1e3"});
  expect_values(
      R"({"type": "integer", "minimum": 1, "exclusiveMinimum": true, "exclusiveMaximum": 9, "multipleOf": 3})",
      {"3", "6"}, {"0", "4", "9"});
  expect_values(R"({"type": "integer", "format": "int8"})", {"-128", "127"}, {"-129", "128"});
}

TEST(JsonSchema, Strings) {
  expect_values(R"({"type": "string", "minLength": 2, "maxLength": 2})",
                {R"("你好")", R"("\n\\")", R"("a\ud83d\ude00")"},
                {R"("a")", R"("abc")", R"("\ud83d\ude00")", R"("a\ud83d")", "\"a\n\""});
  expect_values(R"({"type": "string", "pattern": "a\"", "allOf": [{"pattern": "^[^é]*$"}]})",
                {R"("xa\"y")"}, {R"("a")", R"("a\"é")", R"("a\"\u00e9")"});
}

TEST(JsonSchema, Formats) {
  for (const auto& [format, good, bad] : std::vector<std::array<std::string, 3>>{
           {"date", "2000-02-29", "1900-02-29"},
           {"time", "23:59:59.5+01:00", "23:59:59"},
           {"date-time", "2024-12-31T00:00:00Z", "2024-11-31T00:00:00Z"},
           {"duration", "P1DT2H", "PT"},
           {"email", "a.b@c-d.org", "a..b@c.org"},
           {"hostname", "a-1.b", "a-.b"},
           {"ipv4", "255.0.10.1", "256.0.0.1"},
           {"ipv6", "1::ff:2", "1::2::3"},
           {"uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"},
           {"uri", "https://a.b:80/c?d=%20#e", "/c"},
           {"uri-reference", "../c", "a b"},
           {"json-pointer", "/a~1b", "/a~2"},
           {"regex", R"(^(?:[a-f\\d]{2,4}|x+?)$)", "(a"},
           {"uri-template", "/a/{b}{?c,d}", "{a"},
           {"byte", "YQ==", "YQ="}}) {
    expect_values(R"({"type": "string", "format": ")" + format + "\"}", {'"' + good + '"'},
                  {'"' + bad + '"'});
  }
}

TEST(JsonSchema, AnUnknownFormatIsAnAnnotation) {
  expect_values(R"({"type": "string", "format": "colour", "maxLength": 3})", {R"("?")"},
                {R"("blue")"});
}

TEST(JsonSchema, Arrays) {
  expect_values(R"({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3})",
                {"[1,2]", "[\n  1, 2, 3\n]"}, {"[]", "[1]", "[1,2,3,4]", "[1,null]"});
  expect_values(R"({"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": false})",
                {"[]", "[1]", "[1,2]"}, {"[2]", "[1,2,3]"});
  expect_values(R"({"type": "array", "items": [{"const": 1}], "additionalItems": {"const": 2}})",
                {"[1,2,2]"}, {"[1,1]"});
  expect_values(
      R"({"type": "array", "items": {"enum": [1, 2, 1.0, 3]}, "uniqueItems": true, "minItems": 2})",
      {"[1,3]", "[3,2,1]"}, {"[1,1]", "[1,1.0]", "[3]"});
}

TEST(JsonSchema, Objects) {
  expect_values(
      R"({"type": "object", "properties": {"a": {"const": 1}, "b": {}, "c": false}, "required": ["b"]})",
      {R"({"b":2})", R"({"a": 1, "b": []})"},
      {"{}", R"({"a":2,"b":2})", R"({,"b":2})", R"({"b":2,"c":1})"});
  expect_values(
      R"({"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}, "maxProperties": 2})",
      {R"({"a":1,"ab":2})"},
      {R"({"a":2})", R"({"\u0061":2})", R"({"b":1})", R"({"b":2,"c":2,"d":2})"});
  expect_values(
      R"({"type": "object", "patternProperties": {"^a": {"const": 1}, "b$": {"const": 2}}, "additionalProperties": false})",
      {R"({"ax":1,"xb":2})"}, {R"({"ab":1})", R"({"ab":2})", R"({"x":1})"});
  expect_values(R"({"type": "object", "propertyNames": {"maxLength": 1}, "minProperties": 1})",
                {R"({"a":1})"}, {"{}", R"({"ab":1})"});
}

TEST(JsonSchema, ReferencesAndUnions) {
  expect_values(
      R"({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}})",
      {"[[[]]]"}, {"[1]", "[[[],[]]]"});
  expect_values(R"({"type": "integer", "maximum": 9, "anyOf": [{"maximum": 2}, {"minimum": 8}]})",
                {"2", "8"}, {"5", "10"});
  expect_values(
      R"({"allOf": [{"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": false}, {"properties": {"b": {}}}]})",
      {R"({"a":1})"}, {R"({"b":1})"});
  expect_values(
      R"({"type": "object", "oneOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"properties": {"b": {"const": 1}}, "required": ["b"]}]})",
      {R"({"a":1})", R"({"b":1})"}, {"{}", R"({"a":1,"b":1})"});
}

TEST(JsonSchema, WhatCannotBeEnforcedIsRefusedWithItsPlace) {
  for (const char* keyword :
       {"not", "if", "contains", "dependentRequired", "dependentSchemas", "dependencies",
        "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"}) {
    const std::string text =
        fmt::format(R"({{"properties": {{"a": {{"{}": {{"type": "null"}}}}}}}})", keyword);
    EXPECT_TRUE(is_refused([&] { schema(text); },
                           fmt::format("#/properties/a/{}, which is not supported", keyword)));
  }
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"type": "text"})", "#/type, which is not a type"},
           {R"({"pattern": "(a)\\1"})", "#/pattern, which uses \\1"},
           {R"({"minLength": -1})", "#/minLength, which must be a count"},
           {R"({"maximum": "1"})", "#/maximum, which must be a number"},
           {R"({"multipleOf": 0})", "#/multipleOf"},
           {R"({"$ref": "other.json"})", "#/$ref, which must point into"},
           {R"({"$ref": "#/$defs/a"})", "#/$ref, which points to nothing"},
           {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})",
            "#/oneOf/1, which may match"},
           {R"({"const": [1], "maxItems": 0})", "#/maxItems"},
           {R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "cannot be satisfied"},
           {R"({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})",
            "cannot be satisfied"}}) {
    EXPECT_TRUE(is_refused([&] { schema(text); }, words));
  }
}

TEST(JsonSchema, LargeEnumsAndLengthsFit) {
  expect_language(schema(R"({"enum": [)" + numbered(R"("@ is one of many choices")", 5000) + "]}"),
                  {R"("4999 is one of many choices")"}, {R"("5000 is one of many choices")"});
  expect_language(schema(R"({"type": "string", "maxLength": 65536})"), {R"("a")"}, {"1"});
}

GrammarPointer tag(std::string_view text) {
  return build([&](Builder& builder) {
    return add_structural_tag(builder, JsonFields::parse(text, ""), {});
  });
}

TEST(StructuralTag, ATriggerMustOpenAStructure) {
  expect_language(
      tag(R"({"triggers": ["<f"], "structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}]})"),
      {"", "x < y", "x<f=a>1</f>y<f=a>2</f>"}, {"<f", "<f=b>1</f>", "<f=a>x</f>", "<f=a>1"});
}

TEST(StructuralTag, FormatsNest) {
  expect_language(tag(R"({"format": {"type": "sequence", "elements": [
      {"type": "tag", "begin": "<", "content": {"type": "any_text"}, "end": ">"},
      {"type": "or", "elements": [{"type": "regex", "pattern": "\\d"},
                                  {"type": "plus", "content": {"type": "const_string", "value": "x"}}]},
      {"type": "tags_with_separator", "separator": ",", "at_least_one": true, "tags": [
          {"begin": "(", "content": {"type": "grammar", "grammar": "root ::= 'g'"}, "end": "."}]}]}})"),
                  {"<a>1(g.", "<>xx(g.,(g."}, {"<a>>1(g.", "<a>(g.", "<a>1", "<a>1(g.(g."});
}

TEST(StructuralTag, FaultsAreRefusedWithTheirPlace) {
  EXPECT_TRUE(is_refused([] { tag(R"({"format": {"type": "star", "content": {"type": "x"}}})"); },
                         "'format.content.type' is not supported"));
  EXPECT_TRUE(is_refused([] { tag(R"({"triggers": ["a"], "structures": [{"begin": "b"}]})"); },
                         "'structures[0].begin' starts with no trigger"));
}

TEST(StructuralTag, ManyWordsCanBeExcluded) {
  expect_language(tag(R"({"format": {"type": "any_text", "excludes": [)" +
                      numbered(R"("<word@>")", 50) + "]}}"),
                  {"a <word50> b"}, {"a <word49> b", "<<word0>"});
}

TEST(StructuralTag, MatchingTagsWithTriggersCountsAsWork) {
  const std::string text = R"({"triggers": [)" + numbered(R"("a")", 4000) +
                           R"(], "structures": [)" + numbered(R"({"begin": "a"})", 4000) + "]}";
  EXPECT_TRUE(is_refused([&] { tag(text); }, "too complex"));
}

TEST(JsonSchema, LengthsThatAPatternSkipsAreNoDeadEnd) {
  const GrammarPointer grammar =
      schema(R"({"type": "string", "pattern": "^(a(bbb)*|ccc)$", "minLength": 2, "maxLength": 3})");
  EXPECT_FALSE(Matcher(grammar).advance("\"a"));
  EXPECT_TRUE(accepts(grammar, R"("ccc")"));
  EXPECT_TRUE(is_refused(
      [] { schema(R"({"type": "string", "format": "byte", "minLength": 5, "maxLength": 7})"); },
      "cannot be satisfied"));
  expect_values(R"({"type": "string", "format": "email", "minLength": 7, "maxLength": 254})",
                {R"("ab@c.de")"}, {R"("a@c.de")"});
}

TEST(JsonSchema, CountsThatCanNeverBeMetAreRefused) {
  const std::string nested =
      repeated(R"({"type": "object", "minProperties": 2, "properties": {"a": {}, "b":)", 8) +
      "false" + repeated("}}", 8);
  for (const std::string& text :
       Texts{nested, R"({"type": "array", "minItems": 1, "items": {"$ref": "#"}})",
             R"({"type": "array", "minItems": 2, "prefixItems": [{}], "items": {"$ref": "#"}})",
             R"({"type": "object", "minProperties": 1, "properties": {"a": {"$ref": "#"}}})"}) {
    EXPECT_TRUE(is_refused([&] { schema(text); }, "cannot be satisfied")) << text;
  }
}

TEST(JsonSchema, AWhitespacePatternCannotBreakTheJson) {
  expect_language(schema(R"({"type": "array"})", {R"(\s*|x)"}), {"[ \n1\t]"}, {"[\f1]", "[x1]"});
}

TEST(JsonSchema, KeysThatAreCountedDoNotRepeat) {
  expect_language(
      schema(R"({"properties": {"a": false}, "additionalProperties": true, "minProperties": 2})"),
      {R"({"b": 1, "c": 2})"}, {R"({"b": 1, "b": 2})"});
  expect_values(R"({"type": "object", "minProperties": 2,
                    "propertyNames": {"anyOf": [{"const": "a"}, {"pattern": "^[b1]$"}]}})",
                {R"({"a": "a", "b": {"a": [1]}})"},
                {R"({"a": 1, "a": 2})", R"({"a": 1})", R"({"a": 1, "c": 2})"});
}

TEST(JsonSchema, ABranchOfOneOfIsKeptApartFromTheOthers) {
  expect_values(R"({"type": "object", "oneOf": [{"properties": {"k": {"const": 1}}},
                    {"oneOf": [{"properties": {"k": {"const": 2}}}, {"properties": {"k": {"const": 3}}}]}]})",
                {R"({"k": 1})", R"({"k": 3})"}, {"{}"});
  expect_values(R"({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
                {R"({"a": 1, "c": 2})", R"({"b": 1})"},
                {R"({"a": 1, "b": 2})", R"({"b": 1, "a": 2})"});
  expect_values(
      R"({"oneOf": [{"type": "number", "maximum": 2}, {"type": "number", "exclusiveMinimum": 2},
                    {"type": "string", "pattern": "^a"}, {"type": "string", "pattern": "^b"}]})",
      {"2", "2.5", R"("ab")"}, {R"("c")"});
  EXPECT_TRUE(is_refused(
      [] { schema(R"({"type": "number", "oneOf": [{"maximum": 2}, {"minimum": 2}]})"); }, "oneOf"));
}

TEST(JsonSchema, ALookaheadMayBoundTheLength) {
  expect_values(R"({"type": "string", "pattern": "^(?=.{1,253}$)([a-z]{1,63}\\.)+[a-z]{2,63}$"})",
                {'"' + repeated("a.", 125) + "abc\""},
                {'"' + repeated("a.", 126) + "ab\"", R"("ab")"});
}

TEST(JsonSchema, ALargeRoundDivisor) {
  expect_language(schema(R"({"type": "integer", "multipleOf": 86400})"),
                  {"0", "-86400", "432000", "8640000"}, {"864", "8640", "86500", "43200"});
}

TEST(JsonSchema, UniqueItemsAreComparedByValue) {
  expect_values(R"({"type": "array", "uniqueItems": true})",
                {R"([1, 10, "1", true, [1, 1], {"a": 1}, {"a": 2}, "],"])"},
                {"[1, 1e0]", "[0, -0]", R"(["é", "\u00e9"])", "[[1,2], [ 1, 2 ]]",
                 R"([{"a": 1, "b": 2}, {"b": 2, "a": 1}])"});
}

// Each is compiled once for every branch beside it.
TEST(JsonSchema, ReadingALargeKeywordAgainCountsAsWork) {
  const std::string branches = numbered(R"({"type": "null"})", 2000);
  for (const std::string& keyword :
       {numbered(R"("x@": 0)", 50'000), R"("type": [)" + numbered(R"("null")", 5000) + "]",
        R"("const": ")" + repeated("x", 1'000'000) + '"'}) {
    EXPECT_TRUE(
        is_refused([&] { schema(fmt::format(R"({{{}, "anyOf": [{}]}})", keyword, branches)); },
                   "too complex"));
  }
}

TEST(JsonSchema, ADefinitionIsCompiledOnceForAllItsUses) {
  const std::string uses = numbered(
      R"("a@": {"$ref": "#/$defs/e", "title": "A"}, "b@": {"anyOf": [{"$ref": "#/$defs/e"}, {"type": "null"}], "default": null})",
      10);
  const std::string choices = numbered(R"("@ is one of many choices")", 2000);
  expect_language(
      schema(R"({"properties": {)" + uses + R"(}, "$defs": {"e": {"enum": [)" + choices + "]}}}"),
      {R"({"a1": "7 is one of many choices", "b9": null})"}, {R"({"a1": null})"});
}

TEST(JsonSchema, WideUnionsWithTagsFit) {
  expect_language(schema(R"({"oneOf": [)" + numbered(R"({"const": @, "title": "A"})", 1000) + "]}"),
                  {"999"}, {"1000"});
  const std::string branch =
      R"({"type": "object", "properties": {"a": {}, "kind": {"const": @}}, "required": ["a", "kind"]})";
  expect_language(schema(R"({"oneOf": [)" + numbered(branch, 300) + "]}"),
                  {R"({"a": 1, "kind": 299})"}, {R"({"a": 1, "kind": 300})"});
}

TEST(JsonSchema, TagsThatDoNotTellBranchesApartAreRefused) {
  for (const std::string& branches :
       {numbered(R"({"enum": [@, "both"]})", 2), std::string(R"({"const": 1}, {"const": 1.0})"),
        numbered(R"({"type": "object", "properties": {"kind": {"enum": [@, 2]}}})", 2),
        numbered(R"({"properties": {"kind": {"const": @}}, "required": ["kind"]})", 2)}) {
    EXPECT_TRUE(is_refused([&] { schema(R"({"oneOf": [)" + branches + "]}"); }, "may match"))
        << branches;
  }
}

}  // namespace
}  // namespace isoline::grammar
