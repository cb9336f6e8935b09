#include "api/requests/translation.h"

#include "api/requests/conversation.h"
#include "base/error.h"
#include "base/json.h"

namespace isoline::api {
namespace {

template <typename Read>
auto merging_if_refused(Json chat, const Read& read) {
  const JsonFields body(std::move(chat), "");
  try {
    return read(body);
  } catch (const InputError& error) {
    if (!error.field().empty()) throw;  // The template's refusals blame no field.
    Json merged = merge_system_messages(body.json()["messages"]);
    if (merged == body.json()["messages"]) throw;
    return read(body.with("messages", std::move(merged)));
  }
}

}  // namespace

GenerationRequest read_translated(Json chat, const Service& service) {
  return merging_if_refused(
      std::move(chat), [&](const JsonFields& body) { return read_chat_completion(body, service); });
}

loading::MultiModalText translated_prompt(Json chat, const Service& service) {
  return merging_if_refused(
      std::move(chat), [&](const JsonFields& body) { return Conversation(body, service).prompt; });
}

void copy_members(const JsonFields& from, std::initializer_list<const char*> keys, Json& to) {
  for (const char* key : keys) {
    if (const Json* value = from.find(key)) to[key] = *value;
  }
}

Json function_tool(const JsonFields& tool, const char* schema_key) {
  Json function = Json::object();
  function["name"] = tool.require<std::string>("name");
  copy_members(tool, {"description"}, function);
  if (const auto schema = tool.get<JsonFields>(schema_key)) function["parameters"] = schema->json();
  copy_members(tool, {"input_examples", "output_schema"}, function);
  if (tool.get("defer_loading", false)) function["defer_loading"] = true;
  if (tool.get("strict", false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace isoline::api
