// A model's reply, sorted into reasoning, content and calls, whole and in pieces.

#include "base/json.h"
#include "fuzz/driver/input.h"
#include "text/reply_parser.h"
#include "text/unicode.h"

namespace isoline::fuzz {
namespace {

using namespace text;
using enum ReplyPart::Kind;

ReplyFormat format_of(const Input& input) {
  const JsonFields given = input.fields("format");
  const auto choice = [&](const char* key, size_t count) {
    return static_cast<uint8_t>(given.get<size_t>(key, 0) % count);
  };
  const ReasoningFormat& markers = kReasoningFormats[choice("markers", kReasoningFormats.size())];
  // The server gives Harmony's messages no other format of calls.
  Tools tools{markers.is_harmony() ? &call_format("openai")
                                   : &kCallFormats[choice("syntax", kCallFormats.size())]};
  const JsonFields schemas = input.fields("tools");
  for (const std::string& name : schemas.keys())
    tools.parameters[name] = std::make_shared<const Json>(schemas.require<JsonFields>(name).json());
  return {.reasoning = static_cast<Reasoning>(choice("reasoning", 3)),
          .markers = &markers,
          .constrained = choice("constrained", 2) == 1,
          .tools = tools.parameters.empty() ? nullptr : std::make_shared<const Tools>(tools),
          .single_call = choice("single_call", 2) == 1,
          .content = static_cast<ReplyFormat::Content>(choice("content_or_calls", 3))};
}

// As in a stream, the parts are taken away after each piece.
std::vector<ReplyPart> parse(const ReplyFormat& format, std::string_view reply, size_t piece) {
  const bool is_whole = reply.size() % 2 == 0;
  ReplyParser parser(format);
  std::vector<ReplyPart> all;
  for (bool ended = false; !ended; reply.remove_prefix(std::min(piece, reply.size()))) {
    std::vector<ReplyPart> parts;
    ended = reply.empty();
    ended ? parser.finish(is_whole, parts) : parser.push(reply.substr(0, piece), parts);
    for (const ReplyPart& part : parts) append_part(all, part.kind, part.text);
  }
  return all;
}

}  // namespace

void run(const Input& input) {
  const ReplyFormat format = format_of(input);
  const std::string reply = repair_utf8(input["text"]);
  try {
    const std::vector<ReplyPart> parts = parse(format, reply, SIZE_MAX);
    check(parse(format, reply, 1 + reply.size() % 7) == parts, "the pieces do not matter");
    for (size_t i = 0; i < parts.size(); ++i) {
      check(is_valid_utf8(parts[i].text), "no character is cut");
      if (parts[i].kind != kArguments) continue;
      check(i > 0 && parts[i - 1].kind == kCall, "arguments follow their call");
      if (format.tools->format->arguments == grammar::Notation::kParameters && i + 1 < parts.size())
        check(Json::accept(parts[i].text), "a whole call's arguments are JSON: " + parts[i].text);
    }
  } catch (const Error& error) {
    check(false, fmt::format("no reply is refused: {}", error.what()));
  }
}

}  // namespace isoline::fuzz
