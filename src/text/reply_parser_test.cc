#include "text/reply_parser.h"

#include "base/json.h"
#include "support/grammars.h"
#include "text/reply_grammar.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

using namespace test;
using enum CallSyntax;
using enum ReplyPart::Kind;
using Parts = std::vector<ReplyPart>;

constexpr std::array kSyntaxes{kHermes, kQwenXml, kLlama};
constexpr const char* kParameters =
    R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"},
    "list": {"type": "array", "items": {"type": "string"}}, "maybe": {"type": ["boolean", "null"]}}})";

// One tool, called f.
ReplyFormat format_of(CallSyntax syntax, std::string_view parameters = kParameters) {
  const auto schema = std::make_shared<const Json>(parse_json(parameters, "it"));
  return {.tools = std::make_shared<const Tools>(Tools{syntax, {{"f", schema}}})};
}

Parts parse(const ReplyFormat& format, std::string_view text) {
  ReplyParser parser(format);
  Parts parts;
  parser.push(text, parts);
  parser.finish(parts);
  return parts;
}

std::string shown(const Parts& parts) {
  constexpr std::array kNames{"think", "say", "call", "with"};
  std::string text;
  for (const ReplyPart& part : parts)
    text += fmt::format("{}({})", kNames[static_cast<size_t>(part.kind)], part.text);
  return text;
}

void expect_parts(const ReplyFormat& format,
                  const std::vector<std::pair<std::string, std::string>>& table) {
  for (const auto& [text, expected] : table)
    EXPECT_EQ(shown(parse(format, text)), expected) << text;
}

GrammarPointer calls_of(const Tools& tools) {
  return build([&](grammar::Builder& builder) { return add_calls(builder, tools, false, {}); });
}

TEST(ReplyParser, Reasoning) {
  expect_parts({.reasoning = Reasoning::kOpen}, {{"a</think>b</think>", "think(a)say(b</think>)"},
                                                 {"<think>a</think>", "think(a)"},
                                                 {"a<think></thi", "think(a<think></thi)"}});
  expect_parts({.reasoning = Reasoning::kIfOpened, .constrained = true},
               {{"<think>a</think>\n\n\nb", "think(a)say(\nb)"}, {"a<think>", "say(a<think>)"}});
  expect_parts({}, {{"<think>a</think>", "say(<think>a</think>)"}});
}

TEST(ReplyParser, Hermes) {
  expect_parts(
      format_of(kHermes),
      {{"Hi.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": "
        "\"}\\\"</tool_call>\"}}\n</tool_call>\n",
        R"(say(Hi.)call(f)with({"s": "}\"</tool_call>"}))"},
       {R"(<tool_call>{"arguments": {"n": 1}, "name": "g"}</tool_call>Bye)",
        R"(call(g)with({"n": 1})say(Bye))"},
       {R"(<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "f", "arguments": "{\"n\": 1}"})",
        R"(call(f)with({})call(f)with({"n": 1}))"},
       {R"(<tool_call>{"name": "f", "arguments": {"n": 1)", R"(call(f)with({"n": 1))"},
       {"Use <tool_call> tags. ", "say(Use <tool_call> tags. )"},
       {R"(<tool_call>{"na)", R"(say(<tool_call>{"na))"}});
}

TEST(ReplyParser, QwenXml) {
  const auto call = [](const std::string& key, const std::string& value) {
    return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
           "\n</parameter>\n</function>\n</tool_call>";
  };
  expect_parts(format_of(kQwenXml),
               {{call("s", "12"), R"(call(f)with({"s": "12"}))"},
                {call("s", "\n\"<b>\n"), R"(call(f)with({"s": "\n\"<b>\n"}))"},
                {call("n", "12") + "\n" + call("n", "many"),
                 R"(call(f)with({"n": 12})call(f)with({"n": "many"}))"},
                {call("maybe", "True"), R"(call(f)with({"maybe": true}))"},
                {call("list", R"(["a"])"), R"(call(f)with({"list": ["a"]}))"},
                {call("unknown", "1"), R"(call(f)with({"unknown": "1"}))"},
                {"<tool_call><function=f></tool_call>Bye", "call(f)with({})say(Bye)"},
                {"<tool_call><function=>", "say(<tool_call><function=>)"}});
}

TEST(ReplyParser, Llama) {
  expect_parts(
      format_of(kLlama),
      {{R"(<|python_tag|>{"name": "f", "parameters": {}}; {"type": "function", "name": "f", "parameters": {"n": 1}})",
        R"(call(f)with({})call(f)with({"n": 1}))"},
       {R"({"name": "Ann", "parameters": {}})", R"(say({"name": "Ann", "parameters": {}}))"},
       {R"({"name": "f"}; {a})", R"(say({"name": "f"}; {a}))"}});
}

TEST(ReplyParser, ACallMayComeBeforeTheReasoningEnds) {
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  ReplyFormat format = format_of(kHermes);
  format.reasoning = Reasoning::kOpen;
  expect_parts(format, {{"a" + call + "</think>b", "think(a)call(f)with({})say(b)"},
                        {"<tool_call></think>b", "think(<tool_call>)say(b)"}});
  format.constrained = format.single_call = true;
  expect_parts(format, {{"a" + call + "\n" + call + "\n</think>", "think(a)call(f)with({})"}});
}

TEST(ReplyParser, AConstrainedAnswerMayQuoteACall) {
  const std::string answer = R"(["<tool_call>{\"name\": \"f\"}", <tool_call>{"name": "f"}])";
  ReplyFormat format = format_of(kHermes);
  format.constrained = format.content_or_calls = true;
  expect_parts(format, {{answer, "say(" + answer + ")"},
                        {R"(<tool_call>{"name": "f"})", "call(f)with({})"}});
}

TEST(ReplyParser, ArgumentsComeAsTheyAreWritten) {
  for (const auto& [syntax, text] :
       {std::pair(kHermes, R"(<tool_call>{"name": "f", "arguments": {"s": "ab)"),
        {kQwenXml, "<tool_call><function=f><parameter=s>ab"},
        {kLlama, R"({"name": "f", "parameters": {"s": "ab)"}}) {
    Parts parts;
    ReplyParser(format_of(syntax)).push(text, parts);
    EXPECT_EQ(shown(parts), R"(call(f)with({"s": "ab))");
  }
}

std::string random_reply(std::mt19937& random) {
  static const Texts kPhrases{"<think>",
                              "</think>",
                              "<tool_call>",
                              "</tool_call>",
                              R"({"name": "f")",
                              R"(, "arguments": )",
                              R"(<tool_call>{"name": "f", "arguments": {)",
                              R"({"name": "f", "parameters": {)",
                              "<tool_call><function=f>",
                              "<parameter=s>",
                              "<parameter=n>",
                              "</parameter>",
                              "</function>",
                              "<|python_tag|>",
                              "{",
                              "}",
                              "\"",
                              "\\",
                              "<",
                              ";",
                              "\n",
                              " ",
                              "1",
                              "é",
                              "😀"};
  std::string text;
  for (size_t left = random() % 14; left > 0; --left) text += kPhrases[random() % kPhrases.size()];
  return text;
}

TEST(ReplyParser, ThePartsDoNotDependOnHowTheTextIsCut) {
  std::mt19937 random(1);
  const std::array formats{format_of(kHermes), format_of(kQwenXml), format_of(kLlama)};
  for (int round = 0; round < 30'000; ++round) {
    ReplyFormat format = formats[round % 3];
    format.reasoning = static_cast<Reasoning>(random() % 3);
    format.constrained = random() % 4 == 0;
    const std::string text = random_reply(random);

    ReplyParser parser(format);
    Parts joined;
    const auto take = [&](const Parts& parts) {
      for (const ReplyPart& part : parts) {
        ASSERT_TRUE(is_valid_utf8(part.text)) << text;
        append_part(joined, part.kind, part.text);
      }
    };
    Parts parts;
    for (const std::string_view character : split_characters(text)) {
      parser.push(character, parts);
      if (random() % 3 == 0) take(std::exchange(parts, {}));
    }
    parser.finish(parts);
    take(parts);
    ASSERT_EQ(shown(joined), shown(parse(format, text))) << text;
    ASSERT_FALSE(HasFailure());

    const bool has_marker = text.find("think>") != text.npos || text.find("<|") != text.npos;
    if (has_marker || text.empty() || std::ranges::count(joined, kCall, &ReplyPart::kind) > 0)
      continue;
    ASSERT_EQ(joined.size(), 1U) << text;
    ASSERT_EQ(joined[0].text, text);
  }
}

// The grammar of the schema alone, which has tests of its own, is the judge of the arguments.
void expect_valid_calls(CallSyntax syntax, std::string_view parameters) {
  static const Texts kPhrases{"\"",
                              "]",
                              "}",
                              "[\"",
                              ",",
                              "\n",
                              " ",
                              "1",
                              "2.5",
                              "true",
                              "None",
                              "null",
                              "é",
                              "a",
                              ">",
                              "\\\"",
                              "</parameter>",
                              "\n</parameter>\n",
                              "<parameter=",
                              "</function>",
                              "</tool_call>",
                              "</think>"};
  ReplyFormat format = format_of(syntax, parameters);
  format.reasoning = Reasoning::kOpen;
  format.constrained = true;
  const GrammarPointer replies = build([&](grammar::Builder& builder) {
    return add_reasoning(builder, format.reasoning, add_calls(builder, *format.tools, true, {}));
  });
  const GrammarPointer valid = build([&](grammar::Builder& builder) {
    return grammar::add_json_schema(builder, *format.tools->parameters.at("f"));
  });
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const std::string text = random_match(replies, kPhrases, random);
    Parts parts = parse(format, text);
    if (!parts.empty() && parts[0].kind == kReasoning) parts.erase(parts.begin());
    ASSERT_EQ(parts.size(), 2U) << text;
    ASSERT_EQ(parts[0], (ReplyPart{kCall, "f"})) << text;
    ASSERT_TRUE(accepts(valid, parts[1].text)) << text << "\n" << parts[1].text;
  }
}

TEST(ReplyGrammar, WhatItAllowsIsReadAsValidCalls) {
  for (const CallSyntax syntax : kSyntaxes) {
    expect_valid_calls(syntax, kParameters);
    expect_valid_calls(
        syntax,
        R"({"properties": {"a": {"type": ["string", "integer", "boolean", "null"], "maxLength": 4, "maximum": 5}}, "required": ["a"]})");
    expect_valid_calls(
        syntax,
        R"({"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 2}}, "required": ["a"]})");
  }
}

TEST(ReplyGrammar, FreeTextCannotOpenACallOfItsOwn) {
  const ReplyFormat format = format_of(kHermes);
  const GrammarPointer replies = build([&](grammar::Builder& builder) {
    return add_text_with_calls(builder, *format.tools,
                               add_calls(builder, *format.tools, false, {}));
  });
  const std::string call =
      "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>";
  expect_language(replies, {"Hi <b>", "Hi " + call + "\n" + call},
                  {R"(<tool_call>{"name": "f"}</tool_call>)"});
}

TEST(ReplyParser, NoByteIsLostAroundAMarker) {
  expect_parts(format_of(kLlama),
               {{R"({"name": "f", "parameters": {}é)", "call(f)with({})say(é)"}});
  expect_parts(format_of(kQwenXml), {{"<tool_call><function=f><parameter=list>\n[1, 2",
                                      R"(call(f)with({"list": [1, 2))"}});
  expect_parts({.reasoning = Reasoning::kIfOpened, .constrained = true},
               {{"<think></think>你", "say(你)"}});
}

TEST(ReplyParser, AListMayQuoteTheClosingTag) {
  expect_parts(
      format_of(kQwenXml),
      {{R"(<tool_call><function=f><parameter=list>["</parameter>"]</parameter></function>)",
        R"(call(f)with({"list": ["</parameter>"]}))"},
       {R"(<tool_call><function=f><parameter=s>["</parameter></function>)",
        R"(call(f)with({"s": "[\""}))"}});
}

TEST(ReplyParser, EndlessNestingBeforeANameIsNoCall) {
  const std::string text =
      R"({"parameters": )" + repeated("[", 200) + repeated("]", 200) + R"(, "name": "f"})";
  expect_parts(format_of(kLlama), {{text, "say(" + text + ")"}});
}

TEST(ReplyGrammar, ABareValueIsReadAsTheTypeThatWasWritten) {
  for (
      const char* parameters :
      {R"({"properties": {"a": {"maxLength": 1}}, "required": ["a"]})",
       R"({"properties": {"a": {"enum": ["1", 2.5, "3.5", "</parameter>", "true", false]}}, "required": ["a"]})",
       R"({"anyOf": [{"properties": {"a": {"type": "string", "maxLength": 1}}}, {"properties": {"a": {"const": 77}}}], "required": ["a"]})",
       R"({"propertyNames": {"pattern": "^[ a]{2}$"}, "additionalProperties": {"const": 1}, "maxProperties": 1})"}) {
    expect_valid_calls(kQwenXml, parameters);
  }
  EXPECT_TRUE(is_refused([] { calls_of(*format_of(kQwenXml, R"({"required": ["a>b"]})").tools); },
                         "'a>b', which this tool format cannot spell"));
}

TEST(ReplyGrammar, AHundredToolsWithFormatsFit) {
  const Texts kinds{
      R"("type": "string", "format": "email")",
      R"("type": "string", "format": "date-time")",
      R"("type": "string", "format": "uri", "minLength": 1, "maxLength": 2083)",
      R"("type": "string", "format": "uuid")",
      R"("type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991)",
      R"("type": "number", "exclusiveMinimum": 0)",
      R"("anyOf": [{"type": "string"}, {"type": "null"}])",
      R"("enum": ["low", "high"])",
      R"("type": "boolean")",
      R"("type": "array", "items": {"type": "string", "format": "ipv6"})"};
  Json properties;
  for (size_t i = 0; i < 20; ++i)
    properties[fmt::format("property_{}", i)] =
        parse_json("{" + kinds[i % kinds.size()] + "}", "it");
  for (const CallSyntax syntax : kSyntaxes) {
    Tools tools{syntax};
    for (int i = 0; i < 100; ++i)
      tools.parameters[fmt::format("tool_{}", i)] =
          std::make_shared<const Json>(Json{{"properties", properties}});
    EXPECT_NO_THROW(calls_of(tools));
  }
}

}  // namespace
}  // namespace isoline::text
