#include "api/requests/messages_request.h"

#include "api/requests/fields.h"
#include "api/requests/translation.h"
#include "base/json.h"

namespace isoline::api {
namespace {

// A plain string is one block of text.
std::vector<JsonFields> blocks_of(const JsonFields& owner, const char* key) {
  const Json* content = owner.find(key);
  if (content == nullptr || !content->is_string()) return owner.list<JsonFields>(key);
  return {JsonFields(Json{{"type", "text"}, {"text", *content}}, "")};
}

void add_line(std::optional<std::string>& text, const std::string& line) {
  text = text ? *std::move(text) + "\n" + line : line;
}

std::string text_of(const JsonFields& owner, const char* key) {
  std::optional<std::string> text;
  for (const JsonFields& block : blocks_of(owner, key)) {
    if (block.require<std::string>("type") != "text") block.reject("type", "must be text");
    const auto line = block.require<std::string>("text");
    // It differs in every request, and would defeat the prefix cache.
    if (!line.starts_with("x-anthropic-billing-header")) add_line(text, line);
  }
  return text.value_or("");
}

// A text or an image, as a chat completion has it.
Json part_of(const JsonFields& block) {
  const auto type = block.require<std::string>("type");
  if (type == "text") return {{"type", "text"}, {"text", block.require<std::string>("text")}};
  if (type != "image") block.reject("type", "must be text or image");
  const auto source = block.require<JsonFields>("source");
  const auto kind = source.require<std::string>("type");
  if (kind != "url" && kind != "base64") source.reject("type", "must be base64 or url");
  const std::string url = kind == "url" ? source.require<std::string>("url")
                                        : "data:;base64," + source.require<std::string>("data");
  return {{"type", "image_url"}, {"image_url", url}};
}

// Each result of a tool becomes a message of its own.
void add_message(const JsonFields& message, Json& messages) {
  const auto role = message.require<std::string>("role");
  if (role != "user" && role != "assistant" && role != "system")
    message.reject("role", "must be user, assistant or system");
  if (!message.has("content")) message.reject("content", "is missing");
  Json own = {{"role", role}};
  std::optional<std::string> reasoning;
  for (const JsonFields& block : blocks_of(message, "content")) {
    const auto type = block.require<std::string>("type");
    if (type == "text" || type == "image") {
      own["content"].push_back(part_of(block));
    } else if (type == "thinking") {
      add_line(reasoning, block.require<std::string>("thinking"));
    } else if (type == "tool_use") {
      const auto id = block.require<std::string>("id");
      const auto name = block.require<std::string>("name");
      const auto input = block.require<JsonFields>("input");
      own["tool_calls"].push_back({{"id", id},
                                   {"type", "function"},
                                   {"function", {{"name", name}, {"arguments", input.json()}}}});
    } else if (type == "tool_result") {
      const auto id = block.require<std::string>("tool_use_id");
      Json result = Json::array();
      for (const JsonFields& each : blocks_of(block, "content")) result.push_back(part_of(each));
      messages.push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", result}});
    } else if (type != "redacted_thinking") {
      block.reject("type", "is not a kind of block that this model takes");
    }
  }
  if (reasoning) own["reasoning"] = *reasoning;
  if (own.size() > 1) messages.push_back(std::move(own));
}

void add_messages_tools(const JsonFields& body, Json& chat) {
  for (const JsonFields& tool : body.list<JsonFields>("tools")) {
    if (tool.get<std::string>("type", "custom") != "custom")
      tool.reject("type", "names a tool that only Anthropic runs");
    chat["tools"].push_back(function_tool(tool, "input_schema"));
  }
  const auto choice = body.get<JsonFields>("tool_choice");
  if (!choice) return;
  const auto type = choice->require<std::string>("type");
  if (type == "tool") {
    chat["tool_choice"]["function"]["name"] = choice->require<std::string>("name");
  } else {
    chat["tool_choice"] = type == "any" ? "required" : type;
  }
  if (choice->get("disable_parallel_tool_use", false)) chat["parallel_tool_calls"] = false;
}

}  // namespace

Json messages_as_chat(const JsonFields& body) {
  check_fields(body, Dialect::kMessages);
  Json messages = Json::array();
  if (const std::string system = text_of(body, "system"); !system.empty()) {
    messages.push_back({{"role", "system"}, {"content", system}});
  }
  const size_t preamble = messages.size();
  for (const JsonFields& message : body.list<JsonFields>("messages"))
    add_message(message, messages);
  if (messages.size() == preamble) body.reject("messages", "is missing or empty");

  Json chat = Json::object();
  // A last message of the assistant's is the start of its reply.
  if (messages.back()["role"] == "assistant" && messages.back().size() == 2 &&
      messages.back().contains("content")) {
    chat = {{"add_generation_prompt", false}, {"continue_final_message", true}};
  }
  chat["messages"] = std::move(messages);
  copy_settings(body, chat);
  add_messages_tools(body, chat);
  return chat;
}

}  // namespace isoline::api
