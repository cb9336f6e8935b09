#include "text/chat_template.h"

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/python_strings.h"

namespace isoline::text {
namespace {

// Appended to the last message to find where it ends. The space tells if the template trims it.
constexpr std::string_view kEndMark = "ISOLINE_END_OF_FINAL_MESSAGE ";

// transformers gives a message's reasoning the two names that templates read it by.
void alias_reasoning(Json& message) {
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(name) || message[name].is_null()) continue;
    Json aliased = {{"thinking", message.value("thinking", message[name])}};
    for (const auto& [key, value] : message.items()) {
      if (key != "thinking") append_member(aliased, key, value);
    }
    aliased["reasoning_content"] = message[name];
    message = std::move(aliased);
    return;
  }
}

void mark_end(Json& messages) {
  Json* text = nullptr;
  if (!messages.empty() && messages.back().contains("content")) text = &messages.back()["content"];
  if (text == nullptr || !text->is_string()) {
    reject("continue_final_message is set, but the last message has no text to continue");
  }
  text->get_ref<std::string&>() += kEndMark;
}

std::string cut_at_mark(std::string_view prompt) {
  const size_t mark = prompt.rfind(kEndMark.substr(0, kEndMark.size() - 1));
  if (mark == std::string_view::npos) {
    reject("continue_final_message is set, but the chat template leaves the last message out");
  }
  const std::string_view kept = prompt.substr(0, mark);
  const bool trimmed = !prompt.substr(mark).starts_with(kEndMark);
  return std::string(trimmed ? jinja::strip(kept, jinja::Side::kRight) : kept);
}

}  // namespace

ChatTemplate::ChatTemplate(const Strings& sources, Strings named_tokens)
    : named_tokens_(std::move(named_tokens)) {
  for (const char* name : {"default", "tool_use"}) {
    if (!sources.contains(name)) continue;
    templates_.emplace(name, jinja::Template(sources.at(name)));
    source_ += sources.at(name);
  }
  if (!templates_.contains("default")) fail("none of the chat templates is called 'default'");
}

ChatTemplate::Strings ChatTemplate::find_sources(const Files& files) {
  Strings sources;
  for (const auto& [name, file] : {std::pair("default", "chat_template.jinja"),
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (files.has(file)) sources[name] = files.read_text(file);
  }
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    if (!sources.empty()) break;
    const JsonFields config = files.read_json_if_present(file);
    const Json* entry = config.find("chat_template");
    if (entry != nullptr && entry->is_string()) return {{"default", entry->get<std::string>()}};
    for (const JsonFields& named : config.list<JsonFields>("chat_template")) {
      sources[named.require<std::string>("name")] = named.require<std::string>("template");
    }
  }
  return sources;
}

std::string ChatTemplate::render(const ChatInput& input) const {
  if (input.add_generation_prompt && input.continue_final_message) {
    throw InputError("continue_final_message needs add_generation_prompt to be false",
                     "continue_final_message");
  }
  Json variables = input.variables != nullptr ? *input.variables : Json::object();
  for (const auto& [name, token] : named_tokens_) variables.emplace(name, token);
  variables["add_generation_prompt"] = input.add_generation_prompt;
  for (const auto& [name, value] :
       {std::pair("tools", input.tools), {"documents", input.documents}}) {
    if (value != nullptr || !variables.contains(name)) {
      variables[name] = value != nullptr ? *value : Json();
    }
  }
  variables["messages"] = *input.messages;
  for (Json& message : variables["messages"]) alias_reasoning(message);
  if (input.continue_final_message) mark_end(variables["messages"]);

  const bool use_tools = input.tools != nullptr && templates_.contains("tool_use");
  std::string prompt = templates_.at(use_tools ? "tool_use" : "default").render(variables);
  return input.continue_final_message ? cut_at_mark(prompt) : prompt;
}

}  // namespace isoline::text
