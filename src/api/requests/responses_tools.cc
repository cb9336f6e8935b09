#include "api/requests/responses_tools.h"

#include <fmt/core.h>

#include <algorithm>

#include "api/requests/tool_offer.h"
#include "api/requests/translation.h"
#include "base/cancellation.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::api {
namespace {

constexpr size_t kMaxToolChanges = 8 * kMaxTools;

bool is_hosted(const JsonFields& tool, const std::string& type) {
  if (type == "tool_search") return tool.get<std::string>("execution") != "client";
  if (type == "shell" && tool.has("environment"))
    return tool.require<JsonFields>("environment").get<std::string>("type") != "local";
  return type.starts_with("web_search") ||
         std::ranges::count(split("file_search code_interpreter image_generation mcp clock "
                                  "programmatic_tool_calling video_read",
                                  " "),
                            type) > 0;
}

Json reference_to(const ResponsesTools::Tool& tool) {
  const char* type = tool.type == "custom" ? "custom" : "function";
  return {{"type", type}, {type, {{"name", tool.flat_name()}}}};
}

}  // namespace

std::string ResponsesTools::Tool::flat_name() const {
  return space.empty() || space.ends_with('_') ? space + name : space + "__" + name;
}

void ResponsesTools::add(const JsonFields& tool) {
  if (tool.require<std::string>("type") != "namespace") return add(tool, "", "");
  auto preamble = tool.get<std::string>("description", "");
  const auto space = tool.require<std::string>("name");
  for (const JsonFields& member : tool.list<JsonFields>("tools"))
    add(member, space, std::exchange(preamble, {}));
}

void ResponsesTools::add(const JsonFields& tool, const std::string& space,
                         const std::string& preamble) {
  const auto type = tool.require<std::string>("type");
  if (is_hosted(tool, type)) return;
  const bool is_named = type == "function" || type == "custom";
  const Json* known = find_client_tool(type);
  if (!is_named && (known == nullptr || !known->contains("call")))
    tool.reject("type", "is not a kind of tool that this server knows");

  Tool added{type, space, is_named ? tool.require<std::string>("name") : type};
  const std::string flat_name = added.flat_name();
  if (flat_name.size() > text::kMaxToolNameBytes)
    tool.reject("name", fmt::format("must be at most {} bytes, with its namespace",
                                    text::kMaxToolNameBytes));
  if (++definitions_ > kMaxToolChanges)
    reject("tools are defined more than {} times", kMaxToolChanges);
  Json described = is_named ? tool.json() : *known;
  if (!is_named) {
    copy_members(tool, {"description", "parameters"}, described);
    described["strict"] = true;  // Its call has to fit the type of its item.
  }
  if (const auto width = tool.get<size_t>("display_width"); width && type.starts_with("computer")) {
    described["description"] =
        fmt::format("{} The screen is {} by {} pixels.", (*known)["description"].get<std::string>(),
                    *width, tool.require<size_t>("display_height"));
  }
  if (!preamble.empty())
    described["description"] = trim(preamble + "\n\n" + tool.get<std::string>("description", ""));
  described["name"] = flat_name;
  added.definition = type == "custom" ? Json{{"type", type}, {type, described}}
                                      : function_tool(JsonFields(described, ""), "parameters");

  const auto same = std::ranges::find(tools_, flat_name, &Tool::flat_name);
  if (same != tools_.end() && (same->space != space || same->type != type))
    tool.reject("name", "is the same as another tool's, or is once joined to its namespace");
  if (same == tools_.end() && tools_.size() == kMaxTools)
    reject("'tools' lists more than {}", kMaxTools);
  (same != tools_.end() ? *same : tools_.emplace_back()) = std::move(added);
}

void ResponsesTools::update(const JsonFields& change) {
  const auto set_active = [&](const JsonFields& reference, bool is_active) {
    if (++definitions_ > kMaxToolChanges)
      reject("tools are changed more than {} times", kMaxToolChanges);
    for (const Tool* tool : named_by(reference)) tools_[tool - tools_.data()].is_active = is_active;
  };
  for (Tool& tool : tools_) tool.is_active = tool.is_active && !change.has("replace");
  for (const JsonFields& reference : change.list<JsonFields>("remove"))
    set_active(reference, false);
  for (const char* key : {"replace", "add"}) {
    for (const JsonFields& entry : change.list<JsonFields>(key)) {
      entry.has("reference") ? set_active(entry.require<JsonFields>("reference"), true)
                             : add(entry.require<JsonFields>("definition"));
    }
  }
}

std::vector<const ResponsesTools::Tool*> ResponsesTools::named_by(
    const JsonFields& reference) const {
  const auto type = reference.get<std::string>("type", "function");
  const auto name = reference.get<std::string>("name");
  const auto space = type == "namespace" ? name : reference.get<std::string>("namespace");
  std::vector<const Tool*> found;
  throw_if_cancelled();
  for (const Tool& tool : tools_) {
    const bool has_name =
        name ? tool.name == *name || tool.flat_name() == *name
             : tool.type == type || (type == "computer_use" && tool.type.starts_with("computer"));
    if (space.value_or(tool.space) == tool.space && (has_name || type == "namespace") &&
        type != "mcp") {
      found.push_back(&tool);
    }
  }
  return found;
}

Json ResponsesTools::read_choice(const JsonFields& body) const {
  if (!body.find("tool_choice")->is_object()) return *body.find("tool_choice");
  const auto choice = body.require<JsonFields>("tool_choice");
  if (choice.get<std::string>("type") != "allowed_tools") {
    const std::vector<const Tool*> found = named_by(choice);
    if (found.empty())
      body.reject("tool_choice", "asks for a tool that 'tools' does not list, or that is hosted");
    return reference_to(**std::ranges::min_element(found, {}, &Tool::space));
  }
  const std::vector<JsonFields> references = choice.list<JsonFields>("tools");
  if (references.size() > kMaxTools)
    choice.reject("tools", fmt::format("lists more than {}", kMaxTools));
  std::set<const Tool*> allowed;
  for (const JsonFields& reference : references) {
    const std::vector<const Tool*> found = named_by(reference);
    if (found.empty() && !is_hosted(reference, reference.get<std::string>("type", "function")))
      body.reject("tool_choice", "asks for a tool that 'tools' does not list");
    allowed.insert(found.begin(), found.end());
  }
  Json subset = {{"mode", choice.require<std::string>("mode")}, {"tools", Json::array()}};
  for (const Tool* tool : allowed) subset["tools"].push_back(reference_to(*tool));
  return {{"type", "allowed_tools"}, {"allowed_tools", std::move(subset)}};
}

void ResponsesTools::add_to_chat(const JsonFields& body, Json& chat) const {
  for (const Tool& tool : tools_) {
    if (tool.is_active) chat["tools"].push_back(tool.definition);
  }
  if (body.has("tool_choice")) chat["tool_choice"] = read_choice(body);
}

ResponsesTools::Tool ResponsesTools::find(const std::string& flat_name) const {
  const auto found = std::ranges::find(tools_, flat_name, &Tool::flat_name);
  if (found == tools_.end()) return {"function", "", flat_name};
  return {found->type, found->space, found->name};
}

}  // namespace isoline::api
