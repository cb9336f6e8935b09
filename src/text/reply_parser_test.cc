#include "text/reply_parser.h"

#include "base/json.h"
#include "base/strings.h"
#include "support/grammars.h"
#include "text/reply_grammar.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

using namespace test;
using enum ReplyPart::Kind;
using Parts = std::vector<ReplyPart>;

const CallFormat* const kHermes = &call_format("hermes");
const CallFormat* const kQwenXml = &call_format("qwen3_xml");
const CallFormat* const kLlama = &call_format("llama3_json");
const CallFormat* const kPythonic = &call_format("pythonic");
// Harmony has a parser of its own, and one call to a reply.
const std::vector<CallFormat> kTaggedFormats = [] {
  std::vector<CallFormat> formats(kCallFormats.begin(), kCallFormats.end());
  std::erase_if(formats, [](const CallFormat& format) { return format.is_harmony; });
  return formats;
}();
constexpr const char* kParameters =
    R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"},
    "list": {"type": "array", "items": {"type": "string"}}, "maybe": {"type": ["boolean", "null"]}}})";

// One tool, called f.
ReplyFormat format_of(const CallFormat* syntax, std::string_view parameters = kParameters) {
  const auto schema = std::make_shared<const Json>(parse_json(parameters, "it"));
  return {.tools = std::make_shared<const Tools>(Tools{syntax, {{"f", schema}}})};
}

Parts parse(const ReplyFormat& format, std::string_view text, bool is_whole = true) {
  ReplyParser parser(format);
  Parts parts;
  parser.push(text, parts);
  parser.finish(is_whole, parts);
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
                  const std::vector<std::pair<std::string, std::string>>& table,
                  bool is_whole = true) {
  for (const auto& [text, expected] : table)
    EXPECT_EQ(shown(parse(format, text, is_whole)), expected) << text;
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
       {R"(<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>Bye)",
        R"(call(f)with({"n": 1})say(Bye))"},
       {R"(<tool_call>{"name": "g"}</tool_call>)", "call(g)with({})"},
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

TEST(ReplyParser, Mistral) {
  const std::vector<const CallFormat*> formats = find_call_formats("mistral");
  expect_parts(
      format_of(formats[0]),
      {{R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "123456789"},{"name": "f"}])",
        R"(call(f)with({"n": 1})call(f)with({}))"}});
  expect_parts(format_of(formats[1]),
               {{R"(Hi.[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{})",
                 R"(say(Hi.)call(f)with({"n": 1})call(f)with({}))"}});
}

TEST(ReplyParser, Pythonic) {
  expect_parts(
      format_of(kPythonic),
      {{R"([f(s='it\'s "x"\n\xe9', n = -1.5e3, list=('a', ), maybe=None,), f()])",
        R"(call(f)with({"s": "it's \u0022x\u0022\n\u00e9", "n": -1.5e3, "list": ["a"], "maybe": null})call(f)with({}))"},
       {"[f(s='''a')\n''', n={'k': [True]})]",
        R"(call(f)with({"s": "a')\u000a", "n": {"k": [true]}}))"},
       {R"([f(s='', n=2 + 3, list="\d")])",
        R"(call(f)with({"s": "", "n": "2 + 3", "list": "\\d"}))"},
       {R"([f(s=("a" "b"), n=((1)), list=((), (2), [3, 4]))])",
        R"(call(f)with({"s": "ab", "n": 1, "list": [[], 2, [3, 4]]}))"},
       {"[a link](f) [f(x)] [g()]", "say([a link](f) [f(x)] [g()])"}});
}

TEST(ReplyParser, ACallInTheReasoningCountsOnlyIfItEndsTheReply) {
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  const std::string unknown = R"(<tool_call>{"name": "g"}</tool_call>)";
  ReplyFormat format = format_of(kHermes);
  format.reasoning = Reasoning::kOpen;
  expect_parts(format, {{"a" + call, "think(a)call(f)with({})"},
                        {"a" + call + "\n</think>\n", "think(a)call(f)with({})"},
                        {"a" + call + "</think>b", "think(a" + call + ")say(b)"},
                        {call + "</think>" + call, "think(" + call + ")call(f)with({})"},
                        {call + " No.", "think(" + call + " No.)"},
                        {unknown, "think(" + unknown + ")"},
                        {"<tool_call></think>b", "think(<tool_call>)say(b)"}});
  expect_parts(format, {{"a" + call, "think(a" + call + ")"}}, false);

  format.reports_reasoning = false;
  expect_parts(format,
               {{call + "</think>b\n" + call, "say(" + call + "</think>b)call(f)with({})"}});
}

TEST(ReplyParser, ACallWithinALineCountsIfItEndsTheLine) {
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  expect_parts(format_of(kHermes),
               {{"Sure. " + call, "say(Sure.)call(f)with({})"},
                {"Sure. " + call + "\nBye", "say(Sure.)call(f)with({})say(\nBye)"},
                {"Write " + call + ".", "say(Write " + call + ".)"},
                {"A ` and\n" + call + "!", "say(A ` and)call(f)with({})say(\n!)"}});
}

TEST(ReplyParser, AReplyThatIsCutShortLeaksNoMarkup) {
  for (const CallFormat& syntax : kCallFormats) {
    ReplyFormat format = format_of(&syntax);
    const std::vector<std::pair<std::string, Json>> calls(2, {"f", {{"s", "abc"}, {"n", 1}}});
    const std::string text = write_calls(syntax, calls);
    for (const bool is_forced : {false, true}) {
      format.constrained = is_forced;
      format.content =
          is_forced ? ReplyFormat::Content::kNoContent : ReplyFormat::Content::kAnyContent;
      for (size_t size = is_forced ? 0 : text.find("abc"); size <= text.size(); ++size) {
        const Parts parts = parse(format, text.substr(0, size), false);
        EXPECT_EQ(std::ranges::count(parts, kContent, &ReplyPart::kind), 0) << shown(parts);
        EXPECT_EQ(shown(parts).find('<'), std::string::npos) << shown(parts);
      }
    }
  }
}

TEST(ReplyParser, AnXmlValueMayQuoteItsTags) {
  const std::string head = "<tool_call>\n<function=f>\n<parameter=s>\n";
  expect_parts(format_of(kQwenXml),
               {{head + "a </parameter> b\n</parameter>\n</function>",
                 R"(call(f)with({"s": "a </parameter> b"}))"},
                {head + "a\n<parameter=x> b\n</parameter>\n</function>\n</tool_call>",
                 R"(call(f)with({"s": "a\n<parameter=x> b"}))"},
                // Here the model has forgotten to close them.
                {head + "a\n<parameter=n>\n1\n</function>\n</tool_call>",
                 R"(call(f)with({"s": "a", "n": 1}))"}});
}

TEST(ReplyParser, AConstrainedAnswerMayQuoteACall) {
  const std::string answer = R"(["<tool_call>{\"name\": \"f\"}", <tool_call>{"name": "f"}])";
  ReplyFormat format = format_of(kHermes);
  format.constrained = true;
  format.content = ReplyFormat::Content::kContentOrCalls;
  expect_parts(format, {{answer, "say(" + answer + ")"},
                        {"<tool_call>\n{\"name\": \"f\"}", "call(f)with({})"}});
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
                              "[TOOL_CALLS]",
                              "f[ARGS]",
                              "functools[",
                              "[f(",
                              "s=",
                              ")",
                              "]",
                              "'",
                              "`",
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
  std::vector<ReplyFormat> formats;
  for (const CallFormat& syntax : kCallFormats) formats.push_back(format_of(&syntax));
  for (int round = 0; round < 30'000; ++round) {
    ReplyFormat format = formats[round % formats.size()];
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
    parser.finish(true, parts);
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

struct Message {
  std::string reasoning;
  std::string content;
  std::vector<std::pair<std::string, Json>> calls;
};

// Its texts quote the format's markup: whole calls, their starts and their ends.
Message random_message(const CallFormat& syntax, std::mt19937& random) {
  const auto pick = [&](const Texts& texts) { return texts[random() % texts.size()]; };
  const std::pair<std::string, Json> example{pick({"f", "g"}), {{"s", "x"}, {"n", 1}}};
  const std::string call = write_calls(syntax, {&example, 1});
  const auto whole_characters = [&](size_t size) {
    while (!is_valid_utf8(call.substr(0, size))) ++size;
    return size;
  };
  const std::string start = call.substr(0, whole_characters(1 + random() % call.size()));
  const size_t head = syntax.head("f").size();
  const std::string end = call.substr(whole_characters(head + random() % (call.size() - head)));
  const auto text = [&](Texts phrases) {
    for (const char* plain :
         {"a", "é😀", " ", "\n", "\"", "'", "\\", "{", "]", ",", "<", "<think>"})
      phrases.emplace_back(plain);
    std::string all = "A";
    for (size_t left = random() % 6; left > 0; --left) all += pick(phrases);
    return all + " z.";
  };

  const bool has_fence = call.find("```") != call.npos;
  const std::string fence = has_fence ? "\n````\n" : "\n```\n";
  // Half of a format's own fence would make code of all that follows.
  const auto in_prose = [](const std::string& part) { return replace_all(part, "`", ""); };
  Message message{.reasoning = text({call, "\n" + call + "\n", start, end, "`"})};
  if (random() % 2 == 0) {
    message.content =
        text({fence + call + fence, fence + start + fence, "</think>",
              "See `" + replace_all(call, "\n", "") + "`.", "See " + call + " too",
              "See " + replace_all(in_prose(start), "\n", "") + " too", in_prose(end)});
  }
  // Without escapes, tags that do not pair up cannot always be told from the real ones.
  const bool is_gemma = syntax.arguments == grammar::Notation::kGemma;
  Texts quotes{call, start, end, "</think>", "```"};
  if (is_gemma) quotes = {"<|tool_call>call:f{", "}<tool_call|>", "<|\"", "</think>", "```"};
  if (syntax.arguments == grammar::Notation::kParameters) {
    quotes = {call, fmt::format("{} a", trim(syntax.tags.value_close)), "</think>", "```"};
    for (const std::string_view tag : split(syntax.close, "\n")) quotes.emplace_back(tag);
    const std::string opening = syntax.head("f");
    for (const std::string_view tag : split(opening, "\n")) quotes.emplace_back(tag);
  }
  const Texts in_list = is_gemma ? quotes : Texts{call, start, end};
  for (size_t left = random() % 3; left > 0; --left) {
    message.calls.emplace_back(
        "f", Json{{"s", text(quotes)}, {"list", {text(in_list)}}, {"maybe", nullptr}});
  }
  return message;
}

TEST(ReplyParser, AnyMessageIsReadBackInAnyFormat) {
  std::mt19937 random(1);
  for (int round = 0; round < 28'000; ++round) {
    const CallFormat& syntax = kTaggedFormats[round % kTaggedFormats.size()];
    const Message written = random_message(syntax, random);
    std::string text = fmt::format("<think>{}</think>{}", written.reasoning, written.content);
    if (!written.calls.empty()) text += "\n" + write_calls(syntax, written.calls);

    ReplyFormat format = format_of(&syntax);
    format.reasoning = Reasoning::kIfOpened;
    ReplyParser parser(format);
    Parts parts;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      size = 1 + random() % 9;
      parser.push(text.substr(at, size), parts);
    }
    parser.finish(true, parts);

    Message read;
    for (const auto& [kind, part] : parts) {
      if (kind == kReasoning) read.reasoning += part;
      if (kind == kContent) read.content += part;
      if (kind == kCall) read.calls.emplace_back(part, nullptr);
      if (kind == kArguments) read.calls.back().second = Json::parse(part, nullptr, false);
    }
    ASSERT_EQ(read.reasoning, written.reasoning) << text;
    ASSERT_EQ(read.content, written.content) << text;
    ASSERT_EQ(read.calls, written.calls) << text;
  }
}

ReplyFormat harmony() {
  ReplyFormat format = format_of(&call_format("openai"));
  format.reasoning = Reasoning::kIfOpened;
  format.markers = find_reasoning_format("openai_gptoss");
  return format;
}

TEST(ReplyParser, Harmony) {
  const std::string next = "<|end|><|start|>assistant";
  const std::string thought = "<|channel|>analysis<|message|>Hm <|end|>." + next;
  const std::string call = R"(<|message|>{"s": "<|end|><|start|>assistant"})";
  const std::string called = R"(call(f)with({"s": "<|end|><|start|>assistant"}))";
  const std::vector<std::pair<std::string, std::string>> table{
      {thought + "<|channel|>final<|message|>Say " + next,
       "think(Hm <|end|>.)say(Say " + next + ")"},
      {"<|channel|>final <|constrain|>json<|message|>{}", "say({})"},
      {thought + thought + "<|channel|>fin", "think(Hm <|end|>.\nHm <|end|>.)"},
      {"<|channel|>commentary to=functions.f <|constrain|>json" + call, called},
      {" to=functions.f<|channel|>commentary json" + call, called},
      {"<|channel|>analysis to=functions.f code" + call, called},
      {"<|channel|>commentary<|message|>Wait." + next + " to=functions.f" + call,
       "say(Wait.)" + called},
      {"<|channel|>analysis<|message|>Hm<|end|>", "think(Hm)"},
      {"No header.", "say(No header.)"}};
  expect_parts(harmony(), table);
  for (const auto& [text, expected] : table) {
    ReplyParser parser(harmony());
    Parts parts;
    for (const char byte : text) parser.push({&byte, 1}, parts);
    parser.finish(true, parts);
    EXPECT_EQ(shown(parts), expected);
  }
}

TEST(ReplyParser, APerverseReplyTakesBoundedWork) {
  const std::string text = repeated("a [f(s=(", 20'000);
  EXPECT_EQ(parse(format_of(kPythonic), text), (Parts{{kContent, text}}));
}

// The grammar of the schema alone, which has tests of its own, is the judge of the arguments.
void expect_valid_calls(const CallFormat* syntax, std::string_view parameters) {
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
                              "<|\"|>",
                              "</arg_value>",
                              "</parameter>\n",
                              "<parameter=",
                              "</function>",
                              "</tool_call>",
                              "<tool_call>\n",
                              "[TOOL_CALLS]",
                              "`",
                              ")",
                              "'",
                              "</think>"};
  ReplyFormat format = format_of(syntax, parameters);
  format.reasoning = Reasoning::kOpen;
  format.constrained = format.single_call = true;
  const GrammarPointer replies = build([&](grammar::Builder& builder) {
    const grammar::RuleId calls = add_calls(builder, *format.tools, true, {});
    return add_reasoning(builder, format.reasoning, calls, *format.tools, calls);
  });
  const GrammarPointer valid = build([&](grammar::Builder& builder) {
    return grammar::add_json_schema(builder, *format.tools->parameters.at("f"),
                                    {.any_order = true});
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
  for (const CallFormat& format : kTaggedFormats) {
    const CallFormat* syntax = &format;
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
  expect_language(replies,
                  {"Hi <b>", "Hi " + call + "\n" + call, "Use <tool_call> tags",
                   "```\n" + call + "\n```\nSo.\n" + call, "```\n<tool_call>\nx"},
                  {R"(<tool_call>{"name": "f"}</tool_call>)"});
}

TEST(ReplyGrammar, CodeInTheReasoningEndsWithIt) {
  const ReplyFormat format = format_of(kHermes);
  const GrammarPointer replies = build([&](grammar::Builder& builder) {
    const grammar::RuleId calls = add_calls(builder, *format.tools, false, {});
    const auto answer = add_text_with_calls(builder, *format.tools, calls, Reasoning::kIfOpened);
    return add_reasoning(builder, Reasoning::kIfOpened, answer, *format.tools, calls);
  });
  const std::string start = "<think>```</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": ";
  expect_language(replies, {start + "{}}\n</tool_call>"}, {start + "{\"x\": 1}}\n</tool_call>"});
}

TEST(ReplyGrammar, TheReasoningCannotMeetAConstraint) {
  const GrammarPointer replies = build([](grammar::Builder& builder) {
    const auto answer = grammar::add_ebnf(builder, R"(root ::= .* "FINAL" .*)");
    return add_reasoning(builder, Reasoning::kIfOpened, answer);
  });
  expect_language(replies, {"FINAL", "<think FINAL", "So <think>FINAL", "<think>a</think>FINAL."},
                  {"<think>FINAL", "<think>FINAL</think>\n\nNo."});
}

TEST(ReplyGrammar, ArgumentsComeInAnyOrderAndOnce) {
  const char* parameters =
      R"({"properties": {"end": {}, "start": {}, "x": {}}, "required": ["start"]})";
  for (const CallFormat& syntax : kCallFormats) {
    const auto call = [&](const Texts& keys) {
      std::pair<std::string, Json> written{"f", Json::object()};
      for (const std::string& key : keys) append_member(written.second, key, "v");
      return write_calls(syntax, {&written, 1});
    };
    expect_language(calls_of(*format_of(&syntax, parameters).tools),
                    {call({"start", "end"}), call({"x", "end", "start"}), call({"start"})},
                    {call({"end"}), call({}), call({"start", "end", "start"})});
  }
}

TEST(ReplyGrammar, ACustomToolsTextFollowsItsGrammar) {
  const StringGrammars strings{{"f", ebnf(R"(root ::= "\"" [a\\]+ "\n")")}};
  for (const CallFormat& syntax : kCallFormats) {
    const ReplyFormat format = format_of(&syntax);
    const auto call = [&](const char* text) {
      const std::pair<std::string, Json> written{"f", {{"s", text}}};
      return write_calls(syntax, {&written, 1});
    };
    expect_language(build([&](grammar::Builder& builder) {
                      return add_calls(builder, *format.tools, true, {}, strings);
                    }),
                    {call("\"a\\a\n")}, {call("\"b\n"), call("\"a")});
  }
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
  for (const CallFormat& syntax : kCallFormats) {
    Tools tools{&syntax};
    for (int i = 0; i < 100; ++i)
      tools.parameters[fmt::format("tool_{}", i)] =
          std::make_shared<const Json>(Json{{"properties", properties}});
    EXPECT_NO_THROW(build([&](grammar::Builder& builder) {
      const grammar::RuleId calls = add_calls(builder, tools, false, {});
      return add_reasoning(builder, Reasoning::kOpen, add_text_with_calls(builder, tools, calls),
                           tools, calls);
    }));
  }
}

}  // namespace
}  // namespace isoline::text
