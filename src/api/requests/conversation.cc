#include "api/requests/conversation.h"

#include "api/requests/media_parts.h"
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
    } else if (std::optional<Json> item = media.read(part, type)) {
      parts.push_back(*std::move(item));
    } else {
      part.reject("type", "is not a kind of text, image or video");
    }
  }
  return media.items().size() > items_before ? parts : Json(text);
}

// Templates expect a call's arguments as an object, where the API sends them as JSON text. The
// limit on a body's values did not see those, so `parsed` counts their bytes over the conversation.
Json read_tool_call(const JsonFields& call, size_t& parsed) {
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
  // Templates know no developer, and some would leave the message out without a word.
  const auto role = message.require<std::string>("role");
  Json result = {{"role", role == "developer" ? "system" : role},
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

std::string text_of(const JsonFields& system) {
  const Json* content = system.find("content");
  if (content == nullptr || !content->is_array()) return system.get<std::string>("content", "");
  std::string text;
  for (size_t i = 0; const Json& part : *content) {
    if (i++ != 0) text += '\n';
    if (part.is_object() && !part.contains("text")) reject("a system message can hold only text");
    text += system.convert<std::string>(part.is_object() ? part["text"] : part, "content");
  }
  return text;
}

Json with_default_variables(Json variables, const Settings& settings) {
  const Json defaults = parse_json(settings.default_chat_template_kwargs, "the default variables");
  for (const auto& [name, value] : defaults.items()) variables.emplace(name, Json(value));
  return variables;
}

// As the template is to see them. A developer's messages are among the system's by now.
Json prepare_messages(Json messages, bool had_developer, const Service& service) {
  if (had_developer || service.settings.merge_system_messages) {
    messages = merge_system_messages(messages);
  }
  for (Json& message : messages) {
    const bool is_assistants = message["role"] == "assistant";
    message = service.input_processor().escape(std::move(message), is_assistants);
  }
  return messages;
}

Json read_variables(const JsonFields& body, const Service& service) {
  const Settings& settings = service.settings;
  const auto kwargs = body.get<JsonFields>("chat_template_kwargs");
  Json variables = kwargs ? kwargs->json() : Json::object();
  if (const auto effort = body.get<std::string>("reasoning_effort")) {
    const auto mapped = settings.reasoning_effort_map.find(*effort);
    const std::string& name =
        mapped != settings.reasoning_effort_map.end() ? mapped->second : *effort;
    variables.emplace("reasoning_effort", name);
    variables.emplace("enable_thinking", name != "none");
  }
  return with_default_variables(service.input_processor().escape(std::move(variables)), settings);
}

text::Reasoning reasoning_after(std::string_view prompt, const text::ChatInput& input) {
  if (input.continue_final_message) {
    return text::ends_in_reasoning(prompt) ? text::Reasoning::kOpen : text::Reasoning::kNone;
  }
  if (trim(prompt).ends_with(text::kThinkOpen)) return text::Reasoning::kOpen;
  const bool is_off = trim(prompt).ends_with(text::kThinkClose) ||
                      input.variables->value("enable_thinking", Json()) == false;
  return is_off ? text::Reasoning::kNone : text::Reasoning::kIfOpened;
}

std::string render(const JsonFields& body, const Service& service, const text::ChatInput& input) {
  const auto source = body.get<std::string>("chat_template");
  if (!source) return service.input_processor().chat_template().render(input);
  if (!service.settings.trust_request_chat_template) {
    body.reject("chat_template", "needs --trust-request-chat-template; or use --chat-template");
  }
  try {
    return service.input_processor().compile({{"default", *source}}).render(input);
  } catch (const Error& error) {
    throw InputError(error.what(), "chat_template");
  }
}

}  // namespace

const Json* find_objects(const JsonFields& body, const char* key) {
  const Json* list = body.find(key);
  if (list != nullptr && !list->is_array()) body.reject(key, "must be a list");
  return body.list<JsonFields>(key).empty() ? nullptr : list;
}

Json merge_system_messages(const Json& messages) {
  std::optional<std::string> merged;
  Json rest = Json::array();
  for (const Json& message : messages) {
    if (message["role"] == "system" || message["role"] == "developer") {
      std::string& text = merged ? merged->append("\n\n") : merged.emplace();
      text += text_of(JsonFields(message, ""));
    } else {
      rest.push_back(message);
    }
  }
  if (merged) rest.insert(rest.begin(), Json{{"role", "system"}, {"content", *merged}});
  return rest;
}

Conversation::Conversation(const JsonFields& body, const Service& service) {
  const Settings& settings = service.settings;
  if (find_objects(body, "messages") == nullptr) body.reject("messages", "is missing or empty");
  Json messages = Json::array();
  for (const char* key : {"mm_processor_kwargs", "media_io_kwargs"}) {
    if (!settings.trust_request_mm_kwargs && body.has(key) && !body.find(key)->empty())
      body.reject(key, "is refused by --no-trust-request-mm-kwargs");
  }
  MediaParts media(body, service.engine.executor());
  size_t argument_bytes = 0;
  bool has_developer = false;
  for (const JsonFields& message : body.list<JsonFields>("messages")) {
    messages.push_back(read_message(message, media, argument_bytes));
    has_developer |= *message.find("role") == "developer";
  }
  if (messages.back()["role"] == settings.response_role && messages.back()["content"].is_string()) {
    last_own_text = messages.back()["content"];
  }
  messages = prepare_messages(std::move(messages), has_developer, service);
  const loading::InputProcessor& input_processor = service.input_processor();
  const auto escaped = [&](const char* key) {
    const Json* list = find_objects(body, key);
    return list != nullptr ? input_processor.escape(*list) : Json();
  };
  const Json tools = escaped("tools");
  const Json documents = escaped("documents");
  const Json variables = read_variables(body, service);
  const bool hides_tools = settings.exclude_tools_when_tool_choice_none &&
                           body.json().value("tool_choice", Json()) == "none";
  const text::ChatInput input{
      .messages = &messages,
      .tools = hides_tools || tools.is_null() ? nullptr : &tools,
      .documents = documents.is_null() ? nullptr : &documents,
      .variables = &variables,
      .add_generation_prompt =
          body.get("add_generation_prompt", !service.engine.executor().source().pooling),
      .continue_final_message = body.get("continue_final_message", false),
  };
  prompt = input_processor.resolve(render(body, service, input), media.items());
  reasoning = reasoning_after(prompt.text, input);
}

Conversation::Conversation(std::span<const std::pair<std::string, std::string>> turns,
                           const Service& service) {
  if (turns.empty()) reject("'messages' is missing or empty");
  Json messages = Json::array();
  bool has_developer = false;
  for (const auto& [role, content] : turns) {
    has_developer |= role == "developer";
    messages.push_back({{"role", role}, {"content", content}});
  }
  messages = prepare_messages(std::move(messages), has_developer, service);
  const Json variables = with_default_variables(Json::object(), service.settings);
  const text::ChatInput input{.messages = &messages, .variables = &variables};
  const loading::InputProcessor& input_processor = service.input_processor();
  prompt = input_processor.resolve(input_processor.chat_template().render(input), {});
  reasoning = reasoning_after(prompt.text, input);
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
