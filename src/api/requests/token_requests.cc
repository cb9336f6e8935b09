#include "api/requests/token_requests.h"

#include "api/requests/fields.h"
#include "base/json.h"

namespace isoline::api {
namespace {

// These say how to make a prompt, and have done their work once it is tokens.
constexpr std::array kPromptSettings{
    "add_special_tokens",    "truncate_prompt_tokens", "truncation_side",
    "chat_template",         "chat_template_kwargs",   "documents",
    "add_generation_prompt", "continue_final_message", "reasoning_effort",
    "include_reasoning",     "parallel_tool_calls",    "mm_processor_kwargs",
    "media_io_kwargs"};
constexpr std::array kBesideSampling{
    "stream",           "stream_options",   "priority",          "cache_salt",
    "return_token_ids", "resume_token_ids", "kv_transfer_params"};

// Tokens alone do not say what a conversation's images show, what its tools allow, or where its
// reasoning ends.
bool needs_conversation(const GenerationRequest& request) {
  const loading::SamplingParams& params = request.params;
  return !request.encoder_inputs.empty() || params.grammar || params.thinking_token_budget ||
         !params.stop.empty();
}

}  // namespace

Json render_generate(const JsonFields& body, const GenerationRequest& request, size_t prompt,
                     const Call& call) {
  const loading::SamplingParams& params = request.params;
  const size_t room = call.service.max_model_len() -
                      std::min(call.service.max_model_len(), request.prompts[prompt].size());
  Json sampling = Json::object();
  copy_settings(body, sampling);
  for (const char* key : kPromptSettings) sampling.erase(key);
  for (const char* key : kBesideSampling) sampling.erase(key);
  sampling.erase("max_completion_tokens");
  sampling.update({{"n", request.n},
                   {"temperature", params.temperature},
                   {"top_p", params.top_p},
                   {"top_k", params.top_k},
                   {"min_p", params.min_p},
                   {"repetition_penalty", params.repetition_penalty},
                   {"presence_penalty", params.presence_penalty},
                   {"frequency_penalty", params.frequency_penalty},
                   {"max_tokens", std::min(params.max_tokens.value_or(room), room)}});
  if (params.logprobs) sampling["logprobs"] = *params.logprobs;
  if (params.prompt_logprobs) sampling["prompt_logprobs"] = *params.prompt_logprobs;

  Json rendered = {{"request_id", call.id},
                   {"model", call.model},
                   {"token_ids", request.prompts[prompt]},
                   {"sampling_params", std::move(sampling)},
                   {"features", nullptr}};
  for (const char* key : kBesideSampling) {
    if (const Json* value = body.find(key)) rendered[key] = *value;
  }
  if (body.has("messages") && needs_conversation(request))
    rendered["parse_context"]["chat"] = body.json();
  return rendered;
}

GenerationRequest read_generate(const JsonFields& body, const Service& service) {
  for (const char* key : {"features", "content_parts", "reasoning_ended", "reasoning_parser_kwargs",
                          "ec_transfer_params"}) {
    if (body.has(key)) body.reject(key, "is not supported; send what this server's /render gives");
  }
  check_fields(body, Dialect::kCompletions);
  const auto tokens = body.list<TokenId>("token_ids");
  if (tokens.empty()) body.reject("token_ids", "must list a token or more");
  const auto context = body.get<JsonFields>("parse_context");
  const std::optional<JsonFields> chat = context ? context->get<JsonFields>("chat") : std::nullopt;
  const auto sampling = body.require<JsonFields>("sampling_params");

  Json whole = chat ? chat->json() : Json{{"prompt", tokens}, {"max_tokens", nullptr}};
  for (const char* key : {"max_completion_tokens", "max_output_tokens", "stop_sequences"})
    whole.erase(key);
  copy_settings(body, whole);
  whole.update(sampling.json());
  for (const char* key : kBesideSampling) whole[key] = body.has(key) ? *body.find(key) : Json();
  if (chat) {
    whole["top_logprobs"] = sampling.get<int64_t>("logprobs", 0);
    whole["logprobs"] = sampling.has("logprobs");
  }
  const JsonFields fields(std::move(whole), "");
  GenerationRequest request =
      chat ? read_chat_completion(fields, service) : read_completion(fields, service);
  if (request.prompts.size() != 1 || request.prompts[0] != tokens)
    body.reject("token_ids", "is not the prompt that the rest of the request makes");
  request.echoes.clear();
  request.format = {};  // The text is not parsed.
  return request;
}

}  // namespace isoline::api
