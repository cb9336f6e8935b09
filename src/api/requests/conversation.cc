#include "api/requests/conversation.h"

#include "api/requests/documents.h"
#include "api/requests/history.h"
#include "api/requests/media_parts.h"
#include "api/requests/tool_offer.h"
#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::api {
namespace {

constexpr size_t kMaxArgumentBytes = 2 * kMaxRequestValues;  // A value and its comma take two.

// One text; or, with images or videos, a list of parts as the templates of such models take them.
Json read_content(const JsonFields& message, MediaParts& media) {
  const Json* content = message.find("content");
  if (content == nullptr || !content->is_array()) return message.get<std::string>("content", "");
  const size_t items_before = media.items().size();
  Json parts = Json::array();
  std::string text;
  const auto add_text = [&](const std::string& more) {
    text.append(parts.empty() ? "" : "\n").append(more);
    parts.push_back({{"type", "text"}, {"text", more}});
  };
  for (size_t i = 0; i < content->size(); ++i) {
    if ((*content)[i].is_string()) {
      add_text((*content)[i].get<std::string>());
      continue;
    }
    const auto part = message.convert<JsonFields>((*content)[i], fmt::format("content[{}]", i));
    const auto type = part.require<std::string>("type");
    if (type == "text" || type == "input_text" || type == "output_text" || type == "refusal") {
      add_text(part.require<std::string>(type == "refusal" ? "refusal" : "text"));
    } else if (type == "file" || type == "input_file") {
      add_text(read_file_part(part.get("file", part)));
    } else if (std::optional<Json> item = media.read(part, type)) {
      parts.push_back(*std::move(item));
    } else {
      part.reject("type", "is not a kind of text, file, image or video");
    }
  }
  return media.items().size() > items_before ? parts : Json(text);
}

// Templates expect a call's arguments as an object, where the API sends them as JSON text. The
// limit on a body's values did not see those, so `parsed` counts their bytes over the conversation.
Json read_tool_call(const JsonFields& call, size_t& parsed) {
  if (const auto custom = call.get<JsonFields>("custom")) {
    const Json arguments = {{kCustomInput, custom->require<std::string>("input")}};
    return {
        {"id", call.get<std::string>("id", "")},
        {"type", "function"},
        {"function", {{"name", custom->require<std::string>("name")}, {"arguments", arguments}}}};
  }
  Json result = call.json();
  const auto function = call.require<JsonFields>("function");
  const Json* arguments = function.find("arguments");
  if (arguments == nullptr || *arguments == Json("")) {
    result["function"]["arguments"] = Json::object();
  } else if (arguments->is_string()) {
    const auto& text = arguments->get_ref<const std::string&>();
    parsed += text.size();
    if (parsed > kMaxArgumentBytes) {
      function.reject("arguments", fmt::format("takes the tool calls over the limit of {} bytes",
                                               kMaxArgumentBytes));
    }
    // A call that the model got wrong comes back with every later turn, and must not block them.
    const bool is_object = trim(text).starts_with('{') && Json::accept(text);
    result["function"]["arguments"] =
        is_object ? parse_json(text, "a tool call's 'arguments'") : Json::object();
  }
  return result;
}

Json read_message(const JsonFields& message, MediaParts& media, size_t& argument_bytes) {
  Json result = {{"role", message.require<std::string>("role")},
                 {"content", read_content(message, media)}};
  for (const JsonFields& call : message.list<JsonFields>("tool_calls")) {
    result["tool_calls"].push_back(read_tool_call(call, argument_bytes));
  }
  for (const auto& [key, value] : message.json().items()) {
    if (!value.is_null() && key != "role" && key != "content" && key != "tool_calls") {
      append_member(result, key, value);
    }
  }
  // Clients and templates each use either name.
  for (const auto& [from, to] :
       {std::pair("reasoning", "reasoning_content"), {"reasoning_content", "reasoning"}}) {
    if (const auto reasoning = message.get<std::string>(from)) result.emplace(to, *reasoning);
  }
  return result;
}

Json with_default_variables(Json variables, const Settings& settings) {
  const Json defaults = parse_json(settings.default_chat_template_kwargs, "the default variables");
  for (const auto& [name, value] : defaults.items()) variables.emplace(name, Json(value));
  return variables;
}

void escape_messages(Json& messages, const Service& service) {
  for (Json& message : messages) {
    const bool is_assistants = message["role"] == "assistant";
    message = service.input_processor().escape(std::move(message), is_assistants);
  }
}

void place_system_messages(const text::TemplateProbe& probe, const Settings& settings,
                           Json& messages) {
  if (settings.merge_system_messages) merge_system_messages(messages);
  fit_system_messages(probe, messages);
}

Json read_variables(const JsonFields& body, const text::ChatTemplate& chat_template,
                    const Service& service) {
  const Settings& settings = service.settings;
  const auto kwargs = body.get<JsonFields>("chat_template_kwargs");
  Json variables = kwargs ? kwargs->json() : Json::object();
  const auto effort = body.get<std::string>("reasoning_effort");
  const bool sets_effort = effort && !variables.contains("reasoning_effort");
  const bool is_mapped = effort && settings.reasoning_effort_map.contains(*effort);
  if (effort) {
    const std::string& name = is_mapped ? settings.reasoning_effort_map.at(*effort) : *effort;
    variables.emplace("reasoning_effort", name);
    variables.emplace("enable_thinking", name != "none");
  }
  variables =
      with_default_variables(service.input_processor().escape(std::move(variables)), settings);
  if (sets_effort && !is_mapped) {
    const std::string nearest =
        text::TemplateProbe(chat_template, variables).nearest_effort(*effort);
    if (nearest != *effort) variables["reasoning_effort"] = nearest;
  }
  return variables;
}

// Mistral's two formats share a name, and the later one has a token of its own.
const text::CallFormat* choose_call_format(const text::TemplateProbe& probe,
                                           const Service& service) {
  const std::optional<std::string>& parser = service.settings.tool_call_parser;
  if (!parser || probe.reasoning_format().is_harmony()) return probe.call_format();
  if (text::call_format(*parser).is_harmony)
    reject("--tool-call-parser {} needs a chat template for Harmony", *parser);
  const std::vector<const text::CallFormat*> named = text::find_call_formats(*parser);
  for (const text::CallFormat* format : named) {
    if (named.size() > 1 && (format == probe.call_format() ||
                             service.input_processor().tokenizer().find(format->middle))) {
      return format;
    }
  }
  return named.front();
}

// Where a template has markers that must be parsed, no flag can name others.
const text::ReasoningFormat* choose_markers(const text::TemplateProbe& probe,
                                            const Settings& settings) {
  const text::ReasoningFormat& own = probe.reasoning_format();
  const text::ReasoningFormat* named = settings.reasoning_parser;
  if (own.is_mandatory || named == nullptr) return &own;
  if (named->is_harmony())
    reject("--reasoning-parser {} needs a chat template for Harmony", named->names);
  return named;
}

text::Reasoning reasoning_after(std::string_view prompt, const text::ChatInput& input,
                                const text::ReasoningFormat& markers) {
  if (input.continue_final_message) {
    return text::ends_in_reasoning(prompt, markers) ? text::Reasoning::kOpen
                                                    : text::Reasoning::kNone;
  }
  if (trim(prompt).ends_with(trim(markers.open))) return text::Reasoning::kOpen;
  const bool is_off = trim(prompt).ends_with(markers.close) ||
                      input.variables->value("enable_thinking", Json()) == false;
  return is_off && !markers.is_mandatory ? text::Reasoning::kNone : text::Reasoning::kIfOpened;
}

std::optional<text::ChatTemplate> read_own_template(const JsonFields& body,
                                                    const Service& service) {
  const auto source = body.get<std::string>("chat_template");
  if (!source) return std::nullopt;
  if (!service.settings.trust_request_chat_template) {
    body.reject("chat_template", "needs --trust-request-chat-template; or use --chat-template");
  }
  try {
    return service.input_processor().compile({{"default", *source}});
  } catch (const Error& error) {
    throw InputError(error.what(), "chat_template");
  }
}

Json read_messages(const JsonFields& body, MediaParts& media) {
  Json messages = Json::array();
  size_t argument_bytes = 0;
  for (const JsonFields& message : with_results_in_order(body.list<JsonFields>("messages")))
    messages.push_back(read_message(message, media, argument_bytes));
  return messages;
}

}  // namespace

const Json* find_objects(const JsonFields& body, const char* key) {
  const Json* list = body.find(key);
  if (list != nullptr && !list->is_array()) body.reject(key, "must be a list");
  return body.list<JsonFields>(key).empty() ? nullptr : list;
}

Conversation::Conversation(const JsonFields& body, const Service& service) {
  const Settings& settings = service.settings;
  if (find_objects(body, "messages") == nullptr) body.reject("messages", "is missing or empty");
  for (const char* key : {"mm_processor_kwargs", "media_io_kwargs"}) {
    if (!settings.trust_request_mm_kwargs && body.has(key) && !body.find(key)->empty())
      body.reject(key, "is refused by --no-trust-request-mm-kwargs");
  }
  MediaParts media(body, service.engine.model());
  Json messages = read_messages(body, media);
  if (messages.back()["role"] == settings.response_role && messages.back()["content"].is_string()) {
    last_own_text = messages.back()["content"];
  }
  escape_messages(messages, service);

  const loading::InputProcessor& input_processor = service.input_processor();
  const std::optional<text::ChatTemplate> own_template = read_own_template(body, service);
  const text::ChatTemplate& chat_template =
      own_template ? *own_template : input_processor.chat_template();
  const Json variables = read_variables(body, chat_template, service);
  const Json* given_documents = find_objects(body, "documents");
  const Json documents = input_processor.escape(given_documents ? *given_documents : Json());
  Json tools = input_processor.escape(tools_as_functions(body));
  const bool forbids_calls = body.json().value("tool_choice", Json()) == "none";

  const text::TemplateProbe probe(chat_template, variables);
  markers = choose_markers(probe, settings);
  parses_reasoning = settings.reasoning_parser != nullptr || markers->is_mandatory;
  if (markers->is_harmony()) fit_to_harmony(messages, tools);
  const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
  if (!tools.is_null() || std::any_of(messages.begin(), messages.end(), has_calls)) {
    call_format = choose_call_format(probe, service);
    const text::CallFormat& format = call_format ? *call_format : text::call_format(kPlainCalls);
    fit_calls(probe, format, messages);
    if (!tools.is_null() && !forbids_calls) fit_tools(probe, format, tools, messages);
  }
  place_system_messages(probe, settings, messages);

  const bool hides_tools = settings.exclude_tools_when_tool_choice_none && forbids_calls;
  const text::ChatInput input{
      .messages = &messages,
      .tools = hides_tools || tools.is_null() ? nullptr : &tools,
      .documents = documents.is_null() ? nullptr : &documents,
      .variables = &variables,
      .add_generation_prompt =
          body.get("add_generation_prompt", !service.engine.model().source().pooling),
      .continue_final_message = body.get("continue_final_message", false),
  };
  std::string rendered;
  try {
    rendered = chat_template.render(input);
  } catch (const Error& error) {
    if (!own_template) throw;
    throw InputError(error.what(), "chat_template");
  }
  prompt = input_processor.resolve(std::move(rendered), media.items());
  reasoning = reasoning_after(prompt.text, input, *markers);
}

Conversation::Conversation(std::span<const std::pair<std::string, std::string>> turns,
                           const Service& service) {
  if (turns.empty()) reject("'messages' is missing or empty");
  Json messages = Json::array();
  for (const auto& [role, content] : turns)
    messages.push_back({{"role", role}, {"content", content}});
  escape_messages(messages, service);

  const text::ChatTemplate& chat_template = service.input_processor().chat_template();
  const Json variables = with_default_variables(Json::object(), service.settings);
  const text::TemplateProbe probe(chat_template, variables);
  markers = choose_markers(probe, service.settings);
  parses_reasoning = service.settings.reasoning_parser != nullptr || markers->is_mandatory;
  place_system_messages(probe, service.settings, messages);
  const text::ChatInput input{.messages = &messages, .variables = &variables};
  prompt = service.input_processor().resolve(chat_template.render(input), {});
  reasoning = reasoning_after(prompt.text, input, *markers);
}

std::vector<TokenId> all_tokens(const loading::MultiModalText& prompt, const Service& service,
                                bool add_special) {
  const size_t limit = std::min(service.settings.max_tokenize_tokens, kMaxRequestValues);
  std::optional<std::vector<TokenId>> tokens =
      service.input_processor().tokenizer().encode_within(prompt.text, add_special, limit);
  if (!tokens) reject("the text has more tokens than the limit of {}", limit);
  prompt.expand(*tokens);
  return *std::move(tokens);
}

}  // namespace isoline::api
