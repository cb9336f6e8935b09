#include "api/handlers/response_items.h"

#include "api/requests/tool_offer.h"
#include "api/requests/translation.h"
#include "base/error.h"

namespace isoline::api {

std::optional<Json> call_item(const ResponsesTools::Tool& tool, const std::string& call_id,
                              const std::string& arguments) {
  Json item = {{"call_id", call_id}};
  if (tool.type == "function") {
    item.update({{"type", "function_call"}, {"name", tool.name}, {"arguments", arguments}});
  } else if (tool.type == "custom") {
    item.update(
        {{"type", "custom_tool_call"}, {"name", tool.name}, {"input", custom_input(arguments)}});
  } else {
    const Json& known = *find_client_tool(tool.type);
    item.update(known["call"]);
    try {
      Json& holder = known.contains("key") ? item[known["key"].get<std::string>()] : item;
      holder.update(JsonFields::parse(arguments, "").json());
    } catch (const InputError&) {
      return std::nullopt;
    }
  }
  if (!tool.space.empty()) item["namespace"] = tool.space;
  return item;
}

}  // namespace isoline::api
