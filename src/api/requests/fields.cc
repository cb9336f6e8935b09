#include "api/requests/fields.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::api {
namespace {

// Sets of routes, a bit for each Dialect.
constexpr unsigned kNowhere = 0;
constexpr unsigned kInCompletions = 1;
constexpr unsigned kInChat = 2;
constexpr unsigned kInResponses = 4;
constexpr unsigned kInMessages = 8;
constexpr unsigned kWithTemplate = kInChat | kInResponses | kInMessages;
constexpr unsigned kEverywhere = kInCompletions | kWithTemplate;

enum class Reader : uint8_t {
  kRoute,       // Each route reads it in its own way, if at all.
  kChat,        // The reader of chat completions, to which the other routes pass it.
  kTranslator,  // `translate` gives it chat's name.
};

struct FieldGroup {
  std::string_view names;  // Separated by spaces. A dot leads into an object.
  unsigned honoured;
  Reader reader = Reader::kRoute;
  std::string_view neutral = R"([false, "", [], {}])";  // Beside null, what asks for nothing.
};

constexpr std::array kFields{
    FieldGroup{"max_tokens max_completion_tokens min_tokens temperature top_k top_p min_p seed "
               "presence_penalty frequency_penalty repetition_penalty logit_bias bad_words "
               "allowed_token_ids stop stop_token_ids ignore_eos include_stop_str_in_output "
               "skip_special_tokens add_special_tokens truncate_prompt_tokens truncation_side "
               "response_format structured_outputs structural_tag guided_json guided_json_object "
               "guided_regex guided_choice guided_grammar guided_whitespace_pattern "
               "thinking_token_budget stream stream_interval priority cache_salt",
               kEverywhere, Reader::kChat},
    // These cannot change a raw prompt's reply.
    FieldGroup{"chat_template_kwargs reasoning_effort add_generation_prompt parallel_tool_calls "
               "mm_processor_kwargs media_io_kwargs",
               kEverywhere, Reader::kChat},
    FieldGroup{"chat_template documents continue_final_message", kWithTemplate, Reader::kChat},
    FieldGroup{"include_reasoning", kWithTemplate, Reader::kChat, "[true]"},
    FieldGroup{"max_output_tokens stop_sequences truncation text output_config output_format "
               "reasoning thinking",
               kEverywhere, Reader::kTranslator},

    FieldGroup{"prompt", kInCompletions},
    FieldGroup{"messages", kInChat | kInMessages},
    FieldGroup{"system", kInMessages},
    FieldGroup{"input instructions previous_response_id background", kInResponses},
    FieldGroup{"tools", kWithTemplate},
    FieldGroup{"tool_choice", kWithTemplate, Reader::kRoute, R"(["auto", "none"])"},
    FieldGroup{"echo prompt_logprobs return_token_ids resume_token_ids kv_transfer_params",
               kInCompletions | kInChat},
    FieldGroup{"n best_of", kInCompletions | kInChat, Reader::kRoute, "[1]"},
    FieldGroup{"logprobs", kInCompletions | kInChat, Reader::kRoute, "[false]"},
    FieldGroup{"top_logprobs", kInChat, Reader::kRoute, "[0]"},

    FieldGroup{"suffix use_beam_search prompt_embeds logits_processors logprob_token_ids "
               "repetition_detection watermarking ec_transfer_params "
               "return_token_offsets return_prompt_text return_weight_versions functions audio "
               "moderation conversation previous_input_messages max_tool_calls "
               "enable_response_messages compaction thread mcp_servers container "
               "prompt_cache_options.prewarm reasoning.experimental output_config.task_budget",
               kNowhere},
    FieldGroup{"web_search_options", kNowhere, Reader::kRoute, "[]"},
    FieldGroup{"function_call", kNowhere, Reader::kRoute, R"(["auto", "none"])"},
    FieldGroup{"modalities", kNowhere, Reader::kRoute, R"([[], ["text"]])"},
    FieldGroup{"verbosity text.verbosity", kNowhere, Reader::kRoute, R"(["medium"])"},
    FieldGroup{"reasoning.context reasoning.mode image.context_compression", kNowhere,
               Reader::kRoute, R"(["auto", "standard", "disabled"])"},
    FieldGroup{"resumption.type", kNowhere, Reader::kRoute, R"(["disabled"])"},
    FieldGroup{"context_management", kNowhere, Reader::kRoute,
               R"([[], {}, {"edits": []},
                   {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                   {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]}])"},
};

// Null for a null value too.
const Json* find_field(const JsonFields& body, std::string_view name) {
  const size_t dot = name.find('.');
  const Json* value = body.find(name.substr(0, dot));
  if (value == nullptr || dot == name.npos) return value;
  const auto inner = value->find(name.substr(dot + 1));
  return inner != value->end() && !inner->is_null() ? &*inner : nullptr;
}

bool is_neutral(const Json& value, const FieldGroup& group) {
  constexpr size_t kMostMembers = 2;  // Of any that is, so that no large value is copied.
  // This kind of JSON compares objects whatever the order of their keys.
  const nlohmann::json neutral = nlohmann::json::parse(group.neutral);
  return value.size() <= kMostMembers && std::ranges::count(neutral, nlohmann::json(value)) > 0;
}

void set_setting(Json& chat, const char* key, Json value, const char* source) {
  if (chat.contains(key) && !chat[key].is_null() && chat[key] != value)
    throw InputError(fmt::format("'{}' cannot be combined with '{}'", source, key), source);
  chat[key] = std::move(value);
}

void enable_thinking(bool enabled, const JsonFields& body, Json& chat) {
  if (!body.get<JsonFields>("chat_template_kwargs")) chat["chat_template_kwargs"] = Json::object();
  chat["chat_template_kwargs"].emplace("enable_thinking", enabled);
}

// Some clients give `thinking` or `reasoning` as a switch.
std::optional<JsonFields> settings_or_switch(const JsonFields& body, const char* key, Json& chat) {
  const Json* value = body.find(key);
  if (value == nullptr || !value->is_boolean()) return body.get<JsonFields>(key);
  enable_thinking(value->get<bool>(), body, chat);
  return std::nullopt;
}

void translate_thinking(const JsonFields& body, Json& chat) {
  const auto thinking = settings_or_switch(body, "thinking", chat);
  if (!thinking) return;
  const auto type = thinking->require<std::string>("type");
  const bool enabled = type == "enabled" || type == "adaptive";
  if (!enabled && type != "disabled" && type != "between_tools")
    thinking->reject("type", "must be enabled, adaptive, disabled or between_tools");
  enable_thinking(enabled, body, chat);
  if (thinking->get<std::string>("display") == "omitted") chat["include_reasoning"] = false;
  if (const auto budget = thinking->get<size_t>("budget_tokens"))
    set_setting(chat, "thinking_token_budget", *budget, "thinking");
}

void translate_format(const std::optional<JsonFields>& format, const char* source, Json& chat) {
  if (!format || format->get<std::string>("type") == "text") return;
  Json wrapped = format->json();
  wrapped.emplace("type", "json_schema");
  wrapped["json_schema"] = format->json();
  set_setting(chat, "response_format", std::move(wrapped), source);
}

void translate(const JsonFields& body, Json& chat) {
  if (const auto limit = body.get<size_t>("max_output_tokens"))
    set_setting(chat, "max_tokens", *limit, "max_output_tokens");
  if (std::vector stops = body.list<std::string>("stop_sequences"); !stops.empty()) {
    std::ranges::copy(body.list<std::string>("stop"), std::back_inserter(stops));
    chat["stop"] = stops;
  }
  const auto truncation = body.get<std::string>("truncation", "disabled");
  if (truncation != "auto" && truncation != "disabled")
    body.reject("truncation", "must be auto or disabled");
  if (truncation == "auto") set_setting(chat, "truncate_prompt_tokens", -1, "truncation");

  for (const auto& [key, config] : {std::pair("text", body.get<JsonFields>("text")),
                                    {"reasoning", settings_or_switch(body, "reasoning", chat)},
                                    {"output_config", body.get<JsonFields>("output_config")}}) {
    if (!config) continue;
    if (const auto effort = config->get<std::string>("effort"))
      set_setting(chat, "reasoning_effort", *effort, key);
    translate_format(config->get<JsonFields>("format"), key, chat);
  }
  translate_format(body.get<JsonFields>("output_format"), "output_format", chat);
  translate_thinking(body, chat);
}

// Calls back with the name and value of each that the body has.
template <typename Visit>
void for_each_field(const JsonFields& body, const Visit& visit) {
  for (const FieldGroup& group : kFields) {
    for (const std::string_view name : split(group.names, " ")) {
      if (const Json* value = find_field(body, name)) visit(group, name, *value);
    }
  }
}

}  // namespace

void check_fields(const JsonFields& body, Dialect dialect) {
  for_each_field(body, [&](const FieldGroup& group, std::string_view name, const Json& value) {
    if ((group.honoured >> static_cast<unsigned>(dialect) & 1U) != 0 || is_neutral(value, group))
      return;
    body.reject(name,
                group.honoured == kNowhere ? "is not supported" : "is not supported on this route");
  });
}

void copy_settings(const JsonFields& body, Json& chat) {
  for_each_field(body, [&](const FieldGroup& group, std::string_view name, const Json& value) {
    if (group.reader == Reader::kChat) chat[name] = value;
  });
  translate(body, chat);
}

JsonFields with_chat_names(const JsonFields& body) {
  bool has_foreign_names = false;
  for_each_field(body, [&](const FieldGroup& group, std::string_view, const Json&) {
    has_foreign_names = has_foreign_names || group.reader == Reader::kTranslator;
  });
  if (!has_foreign_names) return body;
  Json chat = body.json();
  translate(body, chat);
  return {std::move(chat), ""};
}

}  // namespace isoline::api
