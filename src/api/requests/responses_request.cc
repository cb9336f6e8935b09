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

std::string flat_name_of(const JsonFields& call) {
  return ResponsesTools::Tool{.space = call.get<std::string>("namespace", ""),
                              .name = call.require<std::string>("name")}
      .flat_name();
}

// None if the item is no call of a tool that the client runs.
std::optional<Json> read_call(const JsonFields& item, const std::string& type) {
  if (type == "custom_tool_call") {
    const Json custom = {{"name", flat_name_of(item)},
                         {"input", item.require<std::string>("input")}};
    return Json{{"type", "custom"}, {"custom", custom}};
  }
  Json function;
  if (type == "function_call") {
    function = {{"name", flat_name_of(item)},
                {"arguments", item.require<std::string>("arguments")}};
  } else if (type == "computer_call") {
    function = {{"name", item.has("actions") ? "computer" : "computer_use_preview"},
                {"arguments", Json::object()}};
    copy_members(item, {item.has("actions") ? "actions" : "action"}, function["arguments"]);
  } else {
    const std::string name = type.substr(0, type.rfind("_call"));
    const Json* known = type.ends_with("_call") ? find_client_tool(name) : nullptr;
    if (known == nullptr || !known->contains("key")) return std::nullopt;
    const auto key = (*known)["key"].get<std::string>();
    function = {{"name", name}, {"arguments", Json::object()}};
    // The model sees the call as it wrote it.
    const Json added = (*known)["call"].value(key, Json::object());
    const auto arguments = item.require<JsonFields>(key);
    for (const auto& [member, value] : arguments.json().items()) {
      if (!value.is_null() && added.value(member, Json()) != value)
        append_member(function["arguments"], member, value);
    }
  }
  return Json{{"type", "function"}, {"function", std::move(function)}};
}

// None if the item is no result of such a tool.
std::optional<Json> read_result(const JsonFields& item, const std::string& type,
                                ResponsesTools& tools) {
  if (type == "tool_search_output") {
    std::string text = "Tools found:";
    for (const JsonFields& tool : item.list<JsonFields>("tools")) {
      tools.add(tool);
      text += " " + tool.get("name", tool.require<std::string>("type"));
    }
    return text;
  }
  if (type == "apply_patch_call_output") {
    const auto output = item.get<std::string>("output");
    return item.require<std::string>("status") + (output ? "\n" + *output : "");
  }
  if (type == "computer_call_output")
    return Json::array({item.require<JsonFields>("output").with("type", "input_image").json()});
  if (type != "function_call_output" && type != "custom_tool_call_output" &&
      type != "local_shell_call_output" && type != "shell_call_output") {
    return std::nullopt;
  }
  if (!item.has("output")) item.reject("output", "is missing");
  return type == "shell_call_output" ? Json(to_text(*item.find("output"))) : *item.find("output");
}

void add_message_item(const JsonFields& item, Json& messages) {
  const auto role = item.require<std::string>("role");
  if (!item.has("content")) item.reject("content", "is missing");
  if (role != "assistant") messages.push_back({{"role", role}});
  (role == "assistant" ? own_turn(messages, {"content"}) : messages.back())["content"] =
      *item.find("content");
}

// `settings` gets those that the item changes.
void add_item(const JsonFields& item, Json& messages, ResponsesTools& tools, Json& settings) {
  const auto type = item.get<std::string>("type", "message");
  // A local shell's result, and a hosted search for tools, have no `call_id`.
  const auto call_id = [&] {
    if (type.starts_with("tool_search")) return item.get<std::string>("call_id", "");
    const bool uses_id = type == "local_shell_call_output" && !item.has("call_id");
    return item.require<std::string>(uses_id ? "id" : "call_id");
  };
  if (type == "message") {
    add_message_item(item, messages);
  } else if (type == "reasoning") {
    own_turn(messages, {"reasoning", "content", "tool_calls"})["reasoning"] = reasoning_of(item);
  } else if (std::optional<Json> call = read_call(item, type)) {
    Json& listed = own_turn(messages, {})["tool_calls"].emplace_back(Json{{"id", call_id()}});
    listed.update(*call);
  } else if (std::optional<Json> result = read_result(item, type, tools)) {
    messages.push_back({{"role", "tool"}, {"tool_call_id", call_id()}, {"content", *result}});
  } else if (type == "additional_tools") {
    for (const JsonFields& tool : item.list<JsonFields>("tools")) tools.add(tool);
  } else if (type == "configuration_update") {
    if (const auto change = item.get<JsonFields>("tools")) tools.update(*change);
    copy_members(item, {"reasoning", "text"}, settings);
  } else if (type == "current_time_reminder") {
    messages.push_back({{"role", "system"},
                        {"content", "The time is " + item.require<std::string>("current_time")}});
  } else {
    item.reject("type", "is not a kind of item that this server takes");
  }
}

}  // namespace

Json input_items(const JsonFields& body) {
  const Json* input = body.find("input");
  if (input == nullptr && body.has("previous_response_id")) return Json::array();
  if (input == nullptr) body.reject("input", "is missing");
  if (input->is_string()) return Json::array({{{"role", "user"}, {"content", *input}}});
  if (!input->is_array()) body.reject("input", "must be a text or a list of items");
  return *input;
}

Json response_as_chat(const JsonFields& body, const Json& items, ResponsesTools& tools) {
  check_fields(body, Dialect::kResponses);
  if (std::ranges::count(body.list<std::string>("include"), "message.output_text.logprobs") > 0) {
    body.reject("include", "asks for logprobs, which only the completions routes give");
  }
  Json chat = {{"messages", Json::array()}};
  if (const auto instructions = body.get<std::string>("instructions")) {
    chat["messages"].push_back({{"role", "system"}, {"content", *instructions}});
  }
  if (items.empty()) body.reject("input", "is empty");
  for (const JsonFields& tool : body.list<JsonFields>("tools")) tools.add(tool);
  Json changes = Json::object();
  for (const JsonFields& item : JsonFields(Json{{"input", items}}, "").list<JsonFields>("input")) {
    add_item(item, chat["messages"], tools, changes);
  }
  if (chat["messages"].empty()) body.reject("input", "holds no message");

  JsonFields settings = body;
  for (const auto& [key, value] : changes.items()) settings = settings.with(key, value);
  check_fields(settings, Dialect::kResponses);
  copy_settings(settings, chat);
  tools.add_to_chat(body, chat);
  return chat;
}

}  // namespace isoline::api
