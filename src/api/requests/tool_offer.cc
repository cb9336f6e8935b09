#include "api/requests/tool_offer.h"

#include "api/requests/conversation.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::api {

std::optional<ToolOffer> read_tool_offer(const JsonFields& body, const Settings& settings) {
  const bool has_tools = find_objects(body, "tools") != nullptr;
  const Json choice = body.has("tool_choice") ? *body.find("tool_choice") : Json("auto");
  ToolOffer offer{.required = choice != "auto", .named = choice.is_object()};
  if (!offer.named && choice != "none" && choice != "auto" && choice != "required") {
    body.reject("tool_choice", "must be none, auto, required, or an object that names a function");
  }
  if (choice == "none" || (!has_tools && !offer.required)) return std::nullopt;
  if (!offer.required && !settings.enable_auto_tool_choice) {
    body.reject("tool_choice",
                "is \"auto\", which needs --enable-auto-tool-choice and --tool-call-parser");
  }
  const std::string only = offer.named ? body.require<JsonFields>("tool_choice")
                                             .require<JsonFields>("function")
                                             .require<std::string>("name")
                                       : "";

  offer.tools.syntax = offer.enforced.syntax =
      settings.call_syntax.value_or(text::CallSyntax::kLlama);
  const std::vector<JsonFields> tools = body.list<JsonFields>("tools");
  if (tools.size() > kMaxTools) body.reject("tools", fmt::format("lists more than {}", kMaxTools));
  for (const JsonFields& tool : tools) {
    if (tool.get<std::string>("type", "function") != "function")
      tool.reject("type", "must be function");
    const auto function = tool.require<JsonFields>("function");
    const auto name = function.require<std::string>("name");
    if (name.empty() || name.size() > text::kMaxToolNameBytes ||
        name.find_first_of("<>\n") != name.npos || trim(name) != name) {
      function.reject(
          "name", fmt::format("must be 1 to {} bytes, without angle brackets or outer white space",
                              text::kMaxToolNameBytes));
    }
    if (offer.named && name != only) continue;
    const auto parameters = function.get<JsonFields>("parameters");
    const bool is_empty = !parameters || parameters->json().empty();
    const auto schema = std::make_shared<const Json>(is_empty ? Json{{"properties", Json::object()}}
                                                              : parameters->json());
    const bool strict = function.get("strict", false) || settings.strict_tools;
    offer.any_strict = offer.any_strict || strict;
    offer.tools.parameters[name] = schema;
    offer.enforced.parameters[name] =
        strict || offer.required ? schema : std::make_shared<const Json>(Json::object());
  }
  if (offer.tools.parameters.empty())
    body.reject("tool_choice", "asks for a tool that 'tools' does not list");
  return offer;
}

}  // namespace isoline::api
