#include "server/requests.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::server {
namespace {

constexpr size_t kDefaultCompletionTokens = 16;
constexpr double kMaxLogitBias = 100;
constexpr size_t kMaxIdBytes = 256;                          // Every event of a stream repeats it.
constexpr size_t kMaxPromptTokens = size_t{1} << 24U;        // Of all choices together.
constexpr size_t kMaxArgumentBytes = 2 * kMaxRequestValues;  // A value and its comma take two.

void refuse_unimplemented(const JsonFields& body) {
  for (const char* key :
       {"echo", "suffix", "use_beam_search", "bad_words", "truncate_prompt_tokens", "prompt_embeds",
        "logits_processors", "structured_outputs", "structural_tag", "guided_json", "guided_regex",
        "guided_choice", "guided_grammar", "functions", "audio"}) {
    const Json* value = body.find(key);
    const bool harmless =
        value == nullptr || *value == false || *value == Json("") || *value == Json::array();
    if (!harmless) body.reject(key, "is not supported");
  }
  const auto format = body.get<JsonFields>("response_format");
  if (format && format->require<std::string>("type") != "text") {
    body.reject("response_format", "is supported only with the type 'text'");
  }
  if (body.get<size_t>("best_of", 0) > body.get<size_t>("n", 1)) {
    body.reject("best_of", "is not supported");
  }
  if (body.get<int64_t>("priority", 0) != 0) body.reject("priority", "is not supported");
}

// Each choice has its own copy of the prompt and the lists, so a small body could fill the memory.
void limit_copies(const JsonFields& body, const GenerationRequest& request) {
  const engine::SamplingParams& params = request.params;
  for (const auto& [key, size] : {std::pair("logit_bias", params.logit_bias.size()),
                                  {"allowed_token_ids", params.allowed_token_ids.size()},
                                  {"stop_token_ids", params.stop_token_ids.size()}}) {
    if (size * request.choices() <= kMaxRequestValues) continue;
    body.reject(key, fmt::format("has {} entries for each of {} choices; the limit is {} in all",
                                 size, request.choices(), kMaxRequestValues));
  }
  if (request.n > 1 && request.prompt_tokens() * request.n > kMaxPromptTokens) {
    body.reject("n", fmt::format("asks for {} copies of {} prompt tokens; the limit is {} in all",
                                 request.n, request.prompt_tokens(), kMaxPromptTokens));
  }
}

void read_logit_bias(const JsonFields& body, engine::SamplingParams& params) {
  const auto biases = body.get<JsonFields>("logit_bias");
  if (!biases) return;
  for (const auto& [key, value] : biases->json().items()) {
    const std::optional<TokenId> token = parse_number<TokenId>(key);
    if (!token) body.reject("logit_bias", "has a key that is not a token id");
    const auto bias = biases->convert<double>(value, key);
    params.logit_bias[*token] = static_cast<float>(std::clamp(bias, -kMaxLogitBias, kMaxLogitBias));
  }
}

engine::SamplingParams read_params(const JsonFields& body, engine::SamplingParams params) {
  params.read_distribution(body);
  params.presence_penalty = body.get("presence_penalty", 0.0);
  params.frequency_penalty = body.get("frequency_penalty", 0.0);
  read_logit_bias(body, params);
  params.allowed_token_ids = body.list<TokenId>("allowed_token_ids");
  if (body.has("allowed_token_ids") && params.allowed_token_ids.empty()) {
    body.reject("allowed_token_ids", "is empty");
  }
  params.seed = body.get<int64_t>("seed");
  if (params.seed == -1) params.seed.reset();

  if (body.has("max_tokens")) params.max_tokens = body.get<size_t>("max_tokens");
  params.min_tokens = body.get<size_t>("min_tokens", 0);
  params.stop = body.list<std::string>("stop");
  params.stop_token_ids = body.list<TokenId>("stop_token_ids");
  params.ignore_eos = body.get("ignore_eos", false);
  params.include_stop_str_in_output = body.get("include_stop_str_in_output", false);
  params.skip_special_tokens = body.get("skip_special_tokens", true);
  params.prompt_logprobs = body.get<int64_t>("prompt_logprobs");
  return params;
}

GenerationRequest read_common(const JsonFields& body, const engine::Language& language) {
  refuse_unimplemented(body);
  GenerationRequest request{.n = body.get<size_t>("n", 1),
                            .params = read_params(body, language.default_params()),
                            .id = body.get<std::string>("request_id"),
                            .stream = body.get("stream", false),
                            .return_token_ids = body.get("return_token_ids", false),
                            .tokens_as_ids = body.get("return_tokens_as_token_ids", false)};
  if (request.n < 1 || request.n > kMaxChoices) {
    body.reject("n", fmt::format("must be between 1 and {}", kMaxChoices));
  }
  if (request.n > 1 && request.params.temperature == 0) {
    body.reject("n", "must be 1 when temperature is 0");
  }
  if (request.id && request.id->size() > kMaxIdBytes) {
    body.reject("request_id", fmt::format("is longer than {} bytes", kMaxIdBytes));
  }
  if (const auto options = body.get<JsonFields>("stream_options")) {
    if (!request.stream) body.reject("stream_options", "needs 'stream' to be true");
    request.final_usage = options->get("include_usage", false);
    request.continuous_usage = request.final_usage && options->get("continuous_usage_stats", false);
  }
  if (request.stream && request.params.prompt_logprobs) {
    body.reject("prompt_logprobs", "cannot be streamed");
  }
  return request;
}

// A text or a list of token ids, or a list of either.
std::vector<std::vector<TokenId>> read_prompts(const JsonFields& body,
                                               const engine::Language& language, size_t n) {
  const Json* field = body.find("prompt");
  if (field == nullptr) body.reject("prompt", "is missing");
  const bool add_special = body.get("add_special_tokens", true);
  const auto read_one = [&](const Json& prompt) {
    if (prompt.is_string()) {
      return language.tokenizer().encode(prompt.get_ref<const std::string&>(), add_special);
    }
    if (!prompt.is_array()) {
      body.reject("prompt", "must be a text, a list of token ids, or a list of either");
    }
    std::vector<TokenId> tokens;
    for (const Json& token : prompt) tokens.push_back(body.convert<TokenId>(token, "prompt"));
    return tokens;
  };
  if (!field->is_array() || field->empty() || field->front().is_number()) return {read_one(*field)};
  if (field->size() * n > kMaxChoices) {
    body.reject("prompt", fmt::format("asks for {} completions; the limit is {}", field->size() * n,
                                      kMaxChoices));
  }
  std::vector<std::vector<TokenId>> prompts;
  for (const Json& prompt : *field) prompts.push_back(read_one(prompt));
  return prompts;
}

std::string read_content(const JsonFields& message) {
  const Json* content = message.find("content");
  if (content == nullptr || !content->is_array()) return message.get<std::string>("content", "");
  std::string text;
  for (size_t i = 0; i < content->size(); ++i) {
    if (i != 0) text += '\n';
    if ((*content)[i].is_string()) {
      text += (*content)[i].get<std::string>();
      continue;
    }
    const auto part = message.convert<JsonFields>((*content)[i], fmt::format("content[{}]", i));
    const auto type = part.require<std::string>("type");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      part.reject("type", "is not a kind of text, which is all that this model takes");
    }
    text += part.require<std::string>(type == "refusal" ? "refusal" : "text");
  }
  return text;
}

// Templates expect a call's arguments as an object, where the API sends them as JSON text. The
// limit on a body's values did not see those, so `parsed` counts their bytes over the conversation.
Json read_tool_call(const JsonFields& call, size_t& parsed) {
  Json result = call.json();
  const auto function = call.require<JsonFields>("function");
  const Json* arguments = function.find("arguments");
  if (arguments == nullptr || *arguments == Json("")) {
    result["function"]["arguments"] = Json::object();
  } else if (arguments->is_string()) {
    const auto& text = arguments->get_ref<const std::string&>();
    parsed += text.size();
    if (parsed > kMaxArgumentBytes) {
      function.reject("arguments", fmt::format("takes the tool calls over the limit of {} bytes",
                                               kMaxArgumentBytes));
    }
    result["function"]["arguments"] = parse_json(text, "a tool call's 'arguments'");
  }
  return result;
}

Json read_message(const JsonFields& message, size_t& argument_bytes) {
  Json result = {{"role", message.require<std::string>("role")},
                 {"content", read_content(message)}};
  for (const JsonFields& call : message.list<JsonFields>("tool_calls")) {
    result["tool_calls"].push_back(read_tool_call(call, argument_bytes));
  }
  for (const auto& [key, value] : message.json().items()) {
    if (!value.is_null() && key != "role" && key != "content" && key != "tool_calls") {
      append_member(result, key, value);
    }
  }
  // Clients and templates each use either name.
  for (const auto& [from, to] :
       {std::pair("reasoning", "reasoning_content"), {"reasoning_content", "reasoning"}}) {
    if (const auto reasoning = message.get<std::string>(from)) result.emplace(to, *reasoning);
  }
  return result;
}

// Null for an empty list too.
const Json* find_objects(const JsonFields& body, const char* key) {
  const Json* list = body.find(key);
  if (list != nullptr && !list->is_array()) body.reject(key, "must be a list");
  return body.list<JsonFields>(key).empty() ? nullptr : list;
}

}  // namespace

size_t GenerationRequest::prompt_tokens() const {
  size_t count = 0;
  for (const std::vector<TokenId>& prompt : prompts) count += prompt.size();
  return count;
}

GenerationRequest read_completion(const JsonFields& body, const engine::Language& language) {
  GenerationRequest request = read_common(body, language);
  // An explicit null asks for as many tokens as there is room for.
  if (!body.json().contains("max_tokens")) {
    request.params.max_tokens =
        std::min(request.params.max_tokens.value_or(SIZE_MAX), kDefaultCompletionTokens);
  }
  request.params.logprobs = body.get<int64_t>("logprobs");
  request.prompts = read_prompts(body, language, request.n);
  limit_copies(body, request);
  return request;
}

GenerationRequest read_chat_completion(const JsonFields& body, const engine::Language& language) {
  GenerationRequest request = read_common(body, language);
  if (const auto limit = body.get<size_t>("max_completion_tokens")) {
    request.params.max_tokens = limit;
  }
  const auto top = body.get<int64_t>("top_logprobs", 0);
  if (body.get("logprobs", false)) {
    request.params.logprobs = top;
  } else if (top != 0) {
    body.reject("top_logprobs", "needs 'logprobs' to be true");
  }
  const Json* choice = body.find("tool_choice");
  const bool has_tools = find_objects(body, "tools") != nullptr;
  if (choice == nullptr ? has_tools : *choice != "none" && (has_tools || *choice != "auto")) {
    body.reject("tool_choice",
                "must be \"none\" when there are tools: tool calls are not parsed from replies");
  }
  request.prompts = {read_conversation(body, language)};
  limit_copies(body, request);
  return request;
}

std::vector<TokenId> read_conversation(const JsonFields& body, const engine::Language& language) {
  if (body.has("chat_template")) {
    body.reject("chat_template", "is not accepted in a request; use --chat-template");
  }
  if (find_objects(body, "messages") == nullptr) body.reject("messages", "is missing or empty");
  Json messages = Json::array();
  size_t argument_bytes = 0;
  for (const JsonFields& message : body.list<JsonFields>("messages")) {
    messages.push_back(read_message(message, argument_bytes));
  }

  const auto kwargs = body.get<JsonFields>("chat_template_kwargs");
  Json variables = kwargs ? kwargs->json() : Json::object();
  if (const auto effort = body.get<std::string>("reasoning_effort")) {
    variables.emplace("reasoning_effort", *effort);
  }

  const text::Tokenizer& tokenizer = language.tokenizer();
  const std::string prompt = language.chat_template().render({
      .messages = &messages,
      .tools = find_objects(body, "tools"),
      .documents = find_objects(body, "documents"),
      .variables = &variables,
      .add_generation_prompt = body.get("add_generation_prompt", true),
      .continue_final_message = body.get("continue_final_message", false),
  });
  // A template writes its own BOS.
  return tokenizer.encode(prompt, body.get("add_special_tokens", false));
}

}  // namespace isoline::server
