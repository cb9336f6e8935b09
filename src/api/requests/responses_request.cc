#include "api/requests/responses_request.h"

#include <algorithm>

#include "api/requests/fields.h"
#include "api/requests/translation.h"
#include "base/json.h"

namespace isoline::api {
namespace {

std::string reasoning_of(const JsonFields& item) {
  std::vector<JsonFields> parts = item.list<JsonFields>("content");
  if (parts.empty()) parts = item.list<JsonFields>("summary");
  std::string text;
  for (const JsonFields& part : parts) text += part.require<std::string>("text");
  return text;
}

// The reasoning, text and calls of one turn are separate items, and one message.
Json& own_turn(Json& messages, std::initializer_list<const char*> not_yet) {
  const auto has = [&](const char* key) { return messages.back().contains(key); };
  if (messages.empty() || messages.back()["role"] != "assistant" ||
      std::ranges::any_of(not_yet, has)) {
    messages.push_back({{"role", "assistant"}});
  }
  return messages.back();
}

void add_item(const JsonFields& item, Json& messages) {
  const auto type = item.get<std::string>("type", "message");
  const auto content = [&](const char* key) -> const Json& {
    if (!item.has(key)) item.reject(key, "is missing");
    return *item.find(key);
  };
  if (type == "message") {
    const auto role = item.require<std::string>("role");
    if (role != "assistant") messages.push_back({{"role", role}});
    (role == "assistant" ? own_turn(messages, {"content"}) : messages.back())["content"] =
        content("content");
  } else if (type == "reasoning") {
    own_turn(messages, {"reasoning", "content", "tool_calls"})["reasoning"] = reasoning_of(item);
  } else if (type == "function_call") {
    Json call = {{"id", item.require<std::string>("call_id")}, {"type", "function"}};
    call["function"]["name"] = item.require<std::string>("name");
    call["function"]["arguments"] = item.require<std::string>("arguments");
    own_turn(messages, {})["tool_calls"].push_back(std::move(call));
  } else if (type == "function_call_output") {
    messages.push_back({{"role", "tool"}});
    messages.back()["tool_call_id"] = item.require<std::string>("call_id");
    messages.back()["content"] = content("output");
  } else {
    item.reject("type", "is not a kind of item that this server takes");
  }
}

void add_responses_tools(const JsonFields& body, Json& chat) {
  for (const JsonFields& tool : body.list<JsonFields>("tools")) {
    if (tool.require<std::string>("type") != "function")
      tool.reject("type", "must be function: the server runs no tools");
    chat["tools"].push_back(function_tool(tool, "parameters"));
  }
  const Json* choice = body.find("tool_choice");
  if (choice != nullptr && choice->is_object()) {
    chat["tool_choice"]["function"]["name"] =
        body.require<JsonFields>("tool_choice").require<std::string>("name");
  } else if (choice != nullptr) {
    chat["tool_choice"] = *choice;
  }
}

}  // namespace

Json input_items(const JsonFields& body) {
  const Json* input = body.find("input");
  if (input == nullptr) body.reject("input", "is missing");
  if (input->is_string()) return Json::array({{{"role", "user"}, {"content", *input}}});
  if (!input->is_array()) body.reject("input", "must be a text or a list of items");
  return *input;
}

Json response_as_chat(const JsonFields& body, const Json& items) {
  check_fields(body, Dialect::kResponses);
  if (std::ranges::count(body.list<std::string>("include"), "message.output_text.logprobs") > 0) {
    body.reject("include", "asks for logprobs, which only the completions routes give");
  }
  Json chat = {{"messages", Json::array()}};
  if (const auto instructions = body.get<std::string>("instructions")) {
    chat["messages"].push_back({{"role", "system"}, {"content", *instructions}});
  }
  if (items.empty()) body.reject("input", "is empty");
  for (const JsonFields& item : JsonFields(Json{{"input", items}}, "").list<JsonFields>("input")) {
    add_item(item, chat["messages"]);
  }
  copy_settings(body, chat);
  add_responses_tools(body, chat);
  return chat;
}

}  // namespace isoline::api
