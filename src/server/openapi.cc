#include "base/json.h"
#include "base/strings.h"
#include "base/version.h"
#include "server/routes.h"

namespace isoline::server {
namespace {

// A line for each object: its name, what it extends, and its members. A `!` marks those that are
// required, `[]` a list, and `|` a choice, which may end a line. Quoted words are constants.
constexpr std::string_view kSchemas = R"(
Scheduled model:string priority:integer cache_salt:string request_id:string
Truncated truncate_prompt_tokens:integer truncation_side:'left'|'right' add_special_tokens:boolean
Settings +Scheduled +Truncated temperature:number top_p:number top_k:integer seed:integer
  min_p:number repetition_penalty:number presence_penalty:number frequency_penalty:number
  logit_bias:object stop:string|string[] stop_token_ids:integer[] ignore_eos:boolean
  include_stop_str_in_output:boolean skip_special_tokens:boolean structured_outputs:Structured
  max_tokens:integer min_tokens:integer thinking_token_budget:integer allowed_token_ids:integer[]
  bad_words:string[] stream:boolean stream_interval:integer response_format:Format
  guided_json:object|string guided_regex:string guided_choice:string[] guided_grammar:string
  guided_whitespace_pattern:string
Generated +Settings n:integer echo:boolean prompt_logprobs:integer return_token_ids:boolean
  return_tokens_as_token_ids:boolean stream_options:StreamOptions resume_token_ids:integer[]
Generate +Scheduled !token_ids:integer[] !sampling_params:object output_mode:'tokens'|'text'
  stream:boolean stream_options:StreamOptions return_token_ids:boolean resume_token_ids:integer[]
StreamOptions include_usage:boolean continuous_usage_stats:boolean
Structured json:object|string json_object:boolean regex:string choice:string[] grammar:string
  structural_tag:string whitespace_pattern:string disable_any_whitespace:boolean
Format !type:'text'|'json_object'|'json_schema'|'structural_tag' json_schema:NamedSchema
NamedSchema name:string !schema:object strict:boolean
Completion +Generated !prompt:string|string[]|integer[]|integer[][] logprobs:integer
Templated tools:Tool[] documents:object[] chat_template:string chat_template_kwargs:object
  add_generation_prompt:boolean continue_final_message:boolean reasoning_effort:string
  mm_processor_kwargs:object media_io_kwargs:object
Chat +Generated +Templated !messages:Turn[] max_completion_tokens:integer logprobs:boolean
  top_logprobs:integer tool_choice:'none'|'auto'|'required'|Tool|Subset
  parallel_tool_calls:boolean include_reasoning:boolean
Turn !role:'system'|'developer'|'user'|'assistant'|'tool' content:string|Part[] reasoning:string
  tool_calls:ToolCall[] tool_call_id:string
Part !type:'text'|'image_url'|'video_url'|'file' text:string image_url:Link video_url:Link file:File
File !file_data:string filename:string
Link !url:string detail:'auto'|'low'|'high'|'original'
Text !type:'text' !text:string
Tool type:'function'|'custom' function:Function custom:Custom
Custom !name:string description:string format:InputFormat
InputFormat !type:'text'|'grammar' grammar:Grammar syntax:'lark'|'regex' definition:string
Grammar !syntax:'lark'|'regex' !definition:string
Subset !type:'allowed_tools' !allowed_tools:Allowed
Allowed !mode:'auto'|'required' !tools:Tool[]
Function !name:string description:string parameters:object strict:boolean
ToolCall id:string type:'function'|'custom' function:Called custom:Called
Called !name:string arguments:string input:string
Embedding +Scheduled +Truncated input:string|string[]|integer[]|integer[][] messages:Turn[]
  encoding_format:'float'|'base64' dimensions:integer use_activation:boolean prompt_name:string
Scored +Scheduled truncate_prompt_tokens:integer use_activation:boolean instruction:string
Score +Scored !queries:string|string[] !documents:string|string[]
Rerank +Scored !query:string !documents:string[] top_n:integer
Invocation +Generated prompt:string messages:Turn[] input:string
Tokenize +Templated model:string prompt:string messages:Turn[] add_special_tokens:boolean
  return_token_strs:boolean
Detokenize model:string !tokens:integer[]
Response +Settings !input:string|Item[] instructions:string
  max_output_tokens:integer tools:FlatTool[] tool_choice:'none'|'auto'|'required'|FlatChoice
  parallel_tool_calls:boolean text:TextSettings reasoning:Effort truncation:'auto'|'disabled'
  previous_response_id:string store:boolean background:boolean metadata:object
  chat_template_kwargs:object
Item type:'message'|'reasoning'|'item_reference'|'additional_tools'|'configuration_update'|
  'current_time_reminder'|'function_call'|'function_call_output'|'custom_tool_call'|
  'custom_tool_call_output'|'shell_call'|'shell_call_output'|'local_shell_call'|
  'local_shell_call_output'|'apply_patch_call'|'apply_patch_call_output'|'tool_search_call'|
  'tool_search_output'|'computer_call'|'computer_call_output' id:string role:string
  content:string|FlatPart[] call_id:string name:string namespace:string arguments:string|object
  input:string action:object actions:object[] operation:object status:string
  output:string|object|object[] tools:object|object[] reasoning:Effort text:TextSettings
  current_time:string
FlatPart !type:'text'|'input_text'|'output_text'|'input_image'|'input_file' text:string
  image_url:string file_data:string filename:string
FlatTool !type:'function'|'custom'|'namespace'|'shell'|'local_shell'|'apply_patch'|'tool_search'|
  'computer'|'computer_use_preview' name:string description:string parameters:object strict:boolean
  format:InputFormat tools:object[] execution:string display_width:integer display_height:integer
FlatChoice !type:string name:string namespace:string mode:'auto'|'required' tools:object[]
TextSettings format:FlatFormat
FlatFormat !type:'text'|'json_object'|'json_schema' name:string schema:object
Effort effort:string
CountTokens model:string !messages:BlockTurn[] system:string|Text[] tools:InputTool[]
  tool_choice:ToolChoice thinking:Thinking output_config:OutputSettings chat_template_kwargs:object
Message +CountTokens +Settings !max_tokens:integer stop_sequences:string[]
BlockTurn !role:'user'|'assistant'|'system' !content:string|Block[]
Block !type:'text'|'image'|'thinking'|'tool_use'|'tool_result'|'document'|'search_result'|
  'tool_reference' text:string thinking:string id:string name:string input:object tool_use_id:string
  content:string|Text[] source:Source|string title:string context:string tool_name:string
Source !type:'text'|'content'|'base64'|'url' data:string url:string content:string|Text[]
InputTool type:string !name:string description:string input_schema:object strict:boolean
ToolChoice !type:'none'|'auto'|'any'|'tool' name:string disable_parallel_tool_use:boolean
Thinking !type:'enabled'|'adaptive'|'disabled' display:string budget_tokens:integer
OutputSettings effort:string format:FlatFormat
UpdateWeights !weight_dir:string
Rpc !method:'reload_weights' kwargs:object
UnloadAdapter !lora_name:string
LoadAdapter +UnloadAdapter !lora_path:string load_inplace:boolean
)";

Json reference(std::string_view name) {
  return {{"$ref", fmt::format("#/components/schemas/{}", name)}};
}

Json schema_of(std::string_view type) {
  const std::vector<std::string_view> options = split(type, "|");
  if (options.size() > 1) {
    Json any;
    for (const std::string_view option : options) any["anyOf"].push_back(schema_of(option));
    return any;
  }
  if (type.ends_with("[]"))
    return {{"type", "array"}, {"items", schema_of(type.substr(0, type.size() - 2))}};
  if (type.starts_with('\'')) return {{"const", trim(type, "'")}};
  return type.front() <= 'Z' ? reference(type) : Json{{"type", type}};
}

Json schemas() {
  Json all;
  std::string name;
  const std::string table = replace_all(kSchemas, "|\n  ", "|");
  for (std::string_view word : split(table, kAsciiSpace)) {
    const size_t colon = word.find(':');
    if (word.starts_with('+')) {
      all[name]["properties"].update(all[word.substr(1)]["properties"]);
      for (const Json& key : Json(all[word.substr(1)]["required"]))
        all[name]["required"].push_back(key);
    } else if (colon == word.npos) {
      name = word;
      all[name] = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
    } else {
      const std::string_view key = trim(word.substr(0, colon), "!");
      if (word.starts_with('!')) all[name]["required"].push_back(key);
      all[name]["properties"][key] = schema_of(word.substr(colon + 1));
    }
  }
  return all;
}

Json operation(const Route& route) {
  Json json = {{"summary", route.summary}};
  if (route.path.find("{id}") != route.path.npos) {
    json["parameters"].push_back(
        {{"name", "id"}, {"in", "path"}, {"required", true}, {"schema", schema_of("string")}});
  }
  if (!route.body.empty()) {
    json["requestBody"]["required"] = true;
    json["requestBody"]["content"]["application/json"]["schema"] = reference(route.body);
  }
  json["responses"]["200"]["description"] = "The reply; with `stream`, server-sent events";
  json["responses"]["default"]["description"] = "A refusal, with its cause under `error`";
  return json;
}

}  // namespace

void describe_api(const api::Call& call) {
  const api::Settings& settings = call.service.settings;
  Json api = {{"openapi", "3.1.0"}, {"info", {{"title", "isoline"}, {"version", version()}}}};
  if (!settings.root_path.empty()) api["servers"].push_back({{"url", settings.root_path}});
  for (const Route& route : routes_of(settings)) {
    Json& entry = api["paths"][route.path][ascii_lower(route.method)] = operation(route);
    if (route.access == Route::Access::kKeyed && !settings.api_keys.empty()) {
      entry["security"].push_back({{"key", Json::array()}});
    }
  }
  static const Json kComponents = {
      {"schemas", schemas()},
      {"securitySchemes", {{"key", {{"type", "http"}, {"scheme", "bearer"}}}}}};
  api["components"] = kComponents;
  call.answer(api);
}

}  // namespace isoline::server
