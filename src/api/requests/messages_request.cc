#include "api/requests/messages_request.h"

#include "api/requests/documents.h"
#include "api/requests/fields.h"
#include "api/requests/tool_offer.h"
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

Json text_part(const std::string& text) { return {{"type", "text"}, {"text", text}}; }

Json image_part(const JsonFields& block) {
  const auto source = block.require<JsonFields>("source");
  const auto kind = source.require<std::string>("type");
  if (kind != "url" && kind != "base64") source.reject("type", "must be base64 or url");
  const std::string url = kind == "url" ? source.require<std::string>("url")
                                        : "data:;base64," + source.require<std::string>("data");
  return {{"type", "image_url"}, {"image_url", url}};
}

// Adds a block of content, as a chat completion has it.
void add_parts(const JsonFields& block, Json& parts) {
  const auto type = block.require<std::string>("type");
  if (type == "text") return parts.push_back(text_part(block.require<std::string>("text")));
  if (type == "image") return parts.push_back(image_part(block));
  if (type == "tool_reference")
    return parts.push_back(text_part("Tool found: " + block.require<std::string>("tool_name")));
  if (type != "document" && type != "search_result")
    block.reject("type", "is not a kind of block that this model takes");

  const JsonFields source = type == "document" ? block.require<JsonFields>("source") : block;
  const auto kind = source.require<std::string>("type");
  if (kind != "text" && kind != "content" && type == "document")
    source.reject("type", "must be text or content: a PDF cannot be read");
  parts.push_back(text_part(document_opening(block)));
  if (kind == "text") parts.push_back(text_part(source.require<std::string>("data")));
  for (const JsonFields& inner : blocks_of(source, "content")) add_parts(inner, parts);
  parts.push_back(text_part(kDocumentClose));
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
    if (type == "thinking") {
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
      if (block.get("is_error", false)) result.push_back(text_part("Error:"));
      if (block.get<std::string>("status") == "running")
        result.push_back(text_part("Still running."));
      for (const JsonFields& each : blocks_of(block, "content")) add_parts(each, result);
      messages.push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", result}});
    } else if (type != "redacted_thinking") {
      add_parts(block, own["content"]);
    }
  }
  if (reasoning) own["reasoning"] = *reasoning;
  if (own.size() > 1) messages.push_back(std::move(own));
}

void add_messages_tool(const JsonFields& tool, Json& chat) {
  const auto type = tool.get<std::string>("type", "custom");
  if (type == "custom") return chat["tools"].push_back(function_tool(tool, "input_schema"));
  for (const char* hosted : {"web_search_", "web_fetch_", "code_execution_", "tool_search_tool_"}) {
    if (type.starts_with(hosted)) return;
  }
  const Json* known = find_client_tool(type.substr(0, type.rfind("_20")));  // Its date.
  if (known == nullptr || known->contains("call"))
    tool.reject("type", "names a tool that only Anthropic's models know");
  const JsonFields described =
      JsonFields(*known, "").with("name", tool.require<std::string>("name"));
  chat["tools"].push_back(function_tool(described, "parameters"));
}

void add_messages_tools(const JsonFields& body, Json& chat) {
  const std::vector<JsonFields> tools = body.list<JsonFields>("tools");
  if (tools.size() > kMaxTools) body.reject("tools", fmt::format("lists more than {}", kMaxTools));
  for (const JsonFields& tool : tools) add_messages_tool(tool, chat);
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
