#include "api/requests/constraints.h"

#include <algorithm>

#include "api/requests/tool_offer.h"
#include "base/json.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/regex.h"
#include "text/grammar/structural_tag.h"
#include "text/markers.h"
#include "text/reply_grammar.h"

namespace isoline::api {
namespace {

using grammar::RuleId;

// One structured output, and where the request has it.
struct Constraint {
  enum class Kind : uint8_t { kSchema, kObject, kRegex, kChoice, kGrammar, kTag };

  Kind kind;
  JsonFields owner;
  std::string key;
};
using enum Constraint::Kind;

std::optional<Constraint> read_response_format(const JsonFields& body) {
  const auto format = body.get<JsonFields>("response_format");
  const auto type = format ? format->require<std::string>("type") : "text";
  if (type == "text") return std::nullopt;
  if (type == "json_object") return Constraint{kObject, body, "response_format"};
  if (type == "structural_tag") return Constraint{kTag, body, "response_format"};
  if (type != "json_schema")
    format->reject("type", "must be text, json_object, json_schema or structural_tag");
  const auto wrapper = format->require<JsonFields>("json_schema");
  if (!wrapper.has("schema")) wrapper.reject("schema", "is missing");
  return Constraint{kSchema, wrapper, "schema"};
}

std::optional<Constraint> find_constraint(const JsonFields& body) {
  std::vector<Constraint> found;
  if (const auto format = read_response_format(body)) found.push_back(*format);
  const auto outputs = body.get<JsonFields>("structured_outputs");
  for (const auto& [kind, name] : {std::pair(kSchema, "json"),
                                   {kObject, "json_object"},
                                   {kRegex, "regex"},
                                   {kChoice, "choice"},
                                   {kGrammar, "grammar"},
                                   {kTag, "structural_tag"}}) {
    const auto look = [&](const JsonFields& owner, const std::string& key) {
      if (kind == kObject ? owner.get(key, false) : owner.has(key))
        found.push_back({kind, owner, key});
    };
    if (outputs) look(*outputs, name);
    look(body, kind == kTag ? name : std::string("guided_") + name);
  }
  if (outputs) {
    outputs->allow_only({"json", "json_object", "regex", "choice", "grammar", "structural_tag",
                         "whitespace_pattern", "disable_any_whitespace",
                         "disable_additional_properties", "disable_fallback"});
    if (found.empty()) body.reject("structured_outputs", "names no constraint");
  }
  // Some clients ask for JSON in general, and then say which.
  if (found.size() == 2 && found[0].kind == kObject && found[1].kind == kSchema) return found[1];
  if (found.size() > 1) {
    found[1].owner.reject(found[1].key, fmt::format("cannot be combined with '{}'", found[0].key));
  }
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

grammar::JsonStyle read_style(const JsonFields& body, const Settings& settings) {
  const JsonFields outputs = body.get("structured_outputs", JsonFields(Json::object(), ""));
  for (const auto& pattern : {outputs.get<std::string>("whitespace_pattern"),
                              body.get<std::string>("guided_whitespace_pattern")}) {
    if (pattern) return {pattern};
  }
  if (outputs.get("disable_any_whitespace", false) || settings.disable_any_whitespace)
    return {std::nullopt};
  return {};
}

// Gives a fault in a grammar the name of the field that it came from.
template <typename Function>
auto blaming(const JsonFields& owner, const std::string& key, const Function& compile) {
  try {
    return compile();
  } catch (const InputError& error) {
    const std::string_view problem = error.what();
    if (problem.starts_with('\'')) throw;  // It names a field already.
    owner.reject(key, problem);
  }
}

RuleId add_constraint(grammar::Builder& builder, const Constraint& constraint,
                      const grammar::JsonStyle& style) {
  const auto& [kind, owner, key] = constraint;
  const auto document = [&] {
    const Json& value = *owner.find(key);
    return value.is_string() ? parse_json(value.get_ref<const std::string&>(), "holds text that",
                                          {.max_values = kMaxRequestValues})
                             : value;
  };
  switch (kind) {
    case kSchema: return grammar::add_json_schema(builder, document(), style);
    case kObject:
      return grammar::add_json_schema(builder, Json::object(), style, grammar::Notation::kObject);
    case kGrammar: return grammar::add_ebnf(builder, owner.require<std::string>(key));
    case kTag: return grammar::add_structural_tag(builder, JsonFields(document(), ""), style);
    case kChoice:
      return builder.text(
          grammar::Automaton::one_of(owner.list<std::string>(key), builder.budget()));
    default:
      return builder.text(grammar::compile_regex(owner.require<std::string>(key),
                                                 grammar::Match::kWhole, builder.budget()));
  }
}

// The parser must see its markers, even where the tokenizer counts them as special.
bool has_special_markers(const text::Tokenizer& tokenizer) {
  if (tokenizer.find(text::kHarmonyMarkers.front())) return true;
  return std::ranges::any_of(text::kMarkers, [&](std::string_view marker) {
    const std::optional<TokenId> id = tokenizer.find(marker);
    return id && tokenizer.is_special(*id);
  });
}

}  // namespace

void read_constraint(const JsonFields& body, const Service& service, GenerationRequest& request) {
  const std::optional<Constraint> constraint = find_constraint(body);
  if (!constraint) return;
  const grammar::JsonStyle style = read_style(body, service.settings);
  request.params.grammar = blaming(constraint->owner, constraint->key, [&] {
    grammar::Builder builder;
    return builder.finish(add_constraint(builder, *constraint, style));
  });
}

void read_chat_constraints(const JsonFields& body, const Service& service,
                           const Conversation& conversation, GenerationRequest& request) {
  using enum text::Reasoning;
  using enum text::ReplyFormat::Content;
  const Settings& settings = service.settings;
  const std::optional<Constraint> constraint = find_constraint(body);
  const std::optional<ToolOffer> offer = read_tool_offer(body, settings, conversation.call_format);
  const bool is_forced = offer && offer->required;
  const bool answers = constraint && !is_forced;

  text::ReplyFormat& format = request.format;
  format.constrained = constraint || (offer && offer->needs_grammar);
  format.content = is_forced ? kNoContent : (answers ? kContentOrCalls : kAnyContent);
  // Where the model may choose to call, a call that it drafts must be told from one that it makes.
  const bool may_draft = offer && format.content == kAnyContent;
  const bool parses = conversation.parses_reasoning;
  const text::ReasoningFormat& markers = *conversation.markers;
  format.markers = request.params.reasoning_markers = &markers;
  format.reports_reasoning = parses || (may_draft && !settings.tool_call_parser);
  const text::Reasoning reasoning = parses || may_draft ? conversation.reasoning : kNone;
  format.reasoning = reasoning == kIfOpened && !format.constrained && parses && markers.is_assumed
                         ? kOpen
                         : reasoning;
  if (format.reports_reasoning) request.params.before_stops = format.reasoning;
  if (offer) {
    format.tools = std::make_shared<const text::Tools>(offer->tools);
    format.single_call = offer->named || !body.get("parallel_tool_calls", true);
    request.names_tool = offer->named;
    request.custom_tools = offer->custom;
  }
  if ((offer || reasoning != kNone) && has_special_markers(service.input_processor().tokenizer()))
    request.params.skip_special_tokens = false;
  if (!format.constrained) return;

  const grammar::JsonStyle style = read_style(body, settings);
  grammar::Builder builder;
  std::vector<RuleId> replies;
  RuleId calls = 0;
  if (offer) {
    replies.push_back(blaming(body, "tools", [&] {
      calls = text::add_calls(builder, offer->enforced, format.single_call, style, offer->grammars);
      return may_draft ? text::add_text_with_calls(builder, offer->tools, calls, reasoning, markers)
                       : calls;
    }));
  }
  request.params.grammar =
      blaming(answers ? constraint->owner : body, answers ? constraint->key : "tools", [&] {
        if (answers)
          replies.push_back(text::add_content(
              builder, reasoning, add_constraint(builder, *constraint, style), markers));
        const RuleId answer = builder.choice(replies);
        return builder.finish(
            offer ? text::add_reasoning(builder, reasoning, answer, offer->tools, calls, markers)
                  : text::add_reasoning(builder, reasoning, answer, markers));
      });
}

void constrain_reply(std::string_view json_schema, text::Reasoning reasoning,
                     const Service& service, loading::SamplingParams& params) {
  params.before_stops = reasoning;
  params.skip_special_tokens = reasoning == text::Reasoning::kNone ||
                               !has_special_markers(service.input_processor().tokenizer());
  if (json_schema.empty()) return;
  grammar::JsonStyle style;
  if (service.settings.disable_any_whitespace) style = {std::nullopt};
  try {
    const Json schema =
        parse_json(json_schema, "holds text that", {.max_values = kMaxRequestValues});
    grammar::Builder builder;
    const RuleId answer = grammar::add_json_schema(builder, schema, style);
    const text::ReasoningFormat& markers = *params.reasoning_markers;
    params.grammar = builder.finish(text::add_reasoning(
        builder, reasoning, text::add_content(builder, reasoning, answer, markers), markers));
  } catch (const InputError& error) {
    reject("'json_schema' {}", error.what());
  }
}

}  // namespace isoline::api
