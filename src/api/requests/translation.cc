#include "api/requests/translation.h"

#include "base/json.h"

namespace isoline::api {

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
