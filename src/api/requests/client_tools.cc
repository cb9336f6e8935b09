// The tools that OpenAI's and Anthropic's own models know without being told. An open model is
// shown each as a function.

#include "api/requests/translation.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::api {
namespace {

// Each property is NAME:TYPE, where a `!` marks those that are required, `[]` a list of that type,
// and `|` a choice of words. "point" is an object of x and y.
Json object_of(std::string_view properties) {
  Json schema = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
  for (const std::string_view property : split(properties, " ")) {
    const std::string name(trim(property.substr(0, property.find(':')), "!"));
    const std::string_view type = trim(property.substr(property.find(':') + 1), "[]");
    Json value = {{"type", type}};
    if (type == "point") value = object_of("!x:integer !y:integer");
    if (type.find('|') != type.npos) value = {{"type", "string"}, {"enum", split(type, "|")}};
    if (property.ends_with("[]")) value = {{"type", "array"}, {"items", value}};
    schema["properties"][name] = std::move(value);
    if (property.starts_with('!')) schema["required"].push_back(name);
  }
  return schema;
}

Json computer_action() {
  Json actions;
  for (const char* action :
       {"!type:click| !button:left|right|wheel|back|forward !x:integer !y:integer",
        "!type:double_click|move !x:integer !y:integer", "!type:drag| !path:point[]",
        "!type:keypress| !keys:string[]", "!type:type| !text:string", "!type:screenshot|wait",
        "!type:scroll| !x:integer !y:integer !scroll_x:integer !scroll_y:integer"}) {
    const std::string_view fields = action;
    const bool uses_mouse = fields.find("!x:") != fields.npos || fields.ends_with("point[]");
    actions.push_back(object_of(std::string(fields) + (uses_mouse ? " keys:string[]" : "")));
  }
  return {{"anyOf", actions}};
}

Json computer_tool(const char* key, const Json& value) {
  return {{"description", "Use the mouse and the keyboard. The result is a screenshot."},
          {"parameters",
           {{"type", "object"}, {"properties", {{key, value}}}, {"required", Json::array({key})}}},
          {"call", {{"type", "computer_call"}, {"pending_safety_checks", Json::array()}}}};
}

// In Responses, a call is the item `call` with the arguments merged into its member `key`, or into
// the item itself.
Json client_tools() {
  Json tools;
  tools["shell"] = {
      {"description", "Run shell commands, one after another."},
      {"parameters", object_of("!commands:string[] timeout_ms:integer max_output_length:integer")},
      {"call", {{"type", "shell_call"}}},
      {"key", "action"}};
  tools["local_shell"] = {
      {"description", "Run a program. `command` is its name and its arguments."},
      {"parameters", object_of("!command:string[] working_directory:string timeout_ms:integer")},
      {"call",
       {{"type", "local_shell_call"}, {"action", {{"type", "exec"}, {"env", Json::object()}}}}},
      {"key", "action"}};
  Json patch = object_of("!type:create_file|update_file|delete_file !path:string diff:string");
  patch["anyOf"] = Json::parse(
      R"([{"required": ["diff"]}, {"properties": {"type": {"const": "delete_file"}}}])");
  tools["apply_patch"] = {
      {"description",
       "Create, update or delete a file. For a new file, `diff` is its lines, each after a +. For "
       "an update, it is hunks that each start with a line @@, in which a line starts with a "
       "space, a - or a +."},
      {"parameters", patch},
      {"call", {{"type", "apply_patch_call"}}},
      {"key", "operation"}};
  tools["tool_search"] = {{"description", "Find more tools."},
                          {"parameters", object_of("!query:string")},
                          {"call", {{"type", "tool_search_call"}, {"execution", "client"}}},
                          {"key", "arguments"}};
  tools["computer_use_preview"] = computer_tool("action", computer_action());
  tools["computer"] = computer_tool("actions", {{"type", "array"}, {"items", computer_action()}});

  tools["bash"] = {{"description", "Run a command in a bash session that lasts, or restart it."},
                   {"parameters", object_of("command:string restart:boolean")}};
  const std::string editing =
      "path:string view_range:integer[] file_text:string old_str:string new_str:string "
      "insert_line:integer insert_text:string";
  const std::string commands =
      "`view` shows a file or a folder, `create` writes `file_text`, `str_replace` replaces the "
      "one "
      "`old_str` with `new_str`, and `insert` puts `insert_text` after `insert_line`.";
  tools["text_editor"] = {
      {"description", "View and edit files. " + commands},
      {"parameters", object_of("!command:view|create|str_replace|insert !" + editing)}};
  tools["memory"] = {
      {"description",
       "Keep notes in files under /memories, and read them before a task. " + commands},
      {"parameters", object_of("!command:view|create|str_replace|insert|delete|rename " + editing +
                               " old_path:string new_path:string")}};
  tools["wait"] = {{"description", "Wait until a tool that is still running has a result."},
                   {"parameters", object_of("timeout_seconds:integer")}};
  return tools;
}

}  // namespace

const Json* find_client_tool(std::string_view type) {
  static const Json kTools = client_tools();
  const auto found = kTools.find(type);
  return found != kTools.end() ? &*found : nullptr;
}

}  // namespace isoline::api
