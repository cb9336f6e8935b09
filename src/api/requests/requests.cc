#include "api/requests/requests.h"

#include <algorithm>

#include "api/requests/constraints.h"
#include "api/requests/conversation.h"
#include "api/requests/fields.h"
#include "api/requests/prompts.h"
#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/detokenizer.h"

namespace isoline::api {
namespace {

constexpr size_t kDefaultCompletionTokens = 16;
constexpr double kMaxLogitBias = 100;
constexpr size_t kMaxPromptTokens = size_t{1} << 24U;  // Of all choices together.
constexpr size_t kMaxSaltBytes = 1024;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;

// Each choice has its own copy of the prompt and the lists, so a small body could fill the memory.
void limit_copies(const JsonFields& body, const GenerationRequest& request) {
  const loading::SamplingParams& params = request.params;
  for (const auto& [key, size] : {std::pair("logit_bias", params.logit_bias.size()),
                                  {"allowed_token_ids", params.allowed_token_ids.size()},
                                  {"stop_token_ids", params.stop_token_ids.size()},
                                  {"bad_words", params.bad_words.size()}}) {
    if (size * request.choices() <= kMaxRequestValues) continue;
    body.reject(key, fmt::format("has {} entries for each of {} choices; the limit is {} in all",
                                 size, request.choices(), kMaxRequestValues));
  }
  if (request.n > 1 && request.prompt_tokens() * request.n > kMaxPromptTokens) {
    body.reject("n", fmt::format("asks for {} copies of {} prompt tokens; the limit is {} in all",
                                 request.n, request.prompt_tokens(), kMaxPromptTokens));
  }
}

void read_logit_bias(const JsonFields& body, loading::SamplingParams& params) {
  const auto biases = body.get<JsonFields>("logit_bias");
  if (!biases) return;
  for (const auto& [key, value] : biases->json().items()) {
    const std::optional<TokenId> token = parse_number<TokenId>(key);
    if (!token) body.reject("logit_bias", "has a key that is not a token id");
    const auto bias = biases->convert<double>(value, key);
    params.logit_bias[*token] = static_cast<float>(std::clamp(bias, -kMaxLogitBias, kMaxLogitBias));
  }
}

// A word is banned both at the start of a text and after a space.
void read_bad_words(const JsonFields& body, const loading::InputProcessor& input_processor,
                    loading::SamplingParams& params) {
  const auto words = body.list<std::string>("bad_words");
  if (words.size() > kMaxBadWords)
    body.reject("bad_words", fmt::format("lists more than {}", kMaxBadWords));
  for (const std::string& word : words) {
    if (word.empty() || word.size() > kMaxBadWordBytes) {
      body.reject("bad_words", fmt::format("must each be 1 to {} bytes long", kMaxBadWordBytes));
    }
    const std::string bare(trim(word).empty() ? word
                                              : word.substr(word.find_first_not_of(kAsciiSpace)));
    for (const std::string& spelling : {bare, " " + bare}) {
      std::vector<TokenId> tokens = input_processor.tokenizer().encode(spelling, false);
      if (!tokens.empty()) params.bad_words.push_back(std::move(tokens));
    }
  }
}

loading::SamplingParams read_params(const JsonFields& body,
                                    const loading::InputProcessor& input_processor) {
  loading::SamplingParams params = input_processor.default_params();
  params.read_distribution(body);
  read_bad_words(body, input_processor, params);
  read_logit_bias(body, params);
  params.allowed_token_ids = body.list<TokenId>("allowed_token_ids");
  if (body.has("allowed_token_ids") && params.allowed_token_ids.empty()) {
    body.reject("allowed_token_ids", "is empty");
  }
  params.seed = body.get<int64_t>("seed");
  if (params.seed == -1) params.seed.reset();

  for (const char* key : {"max_tokens", "max_completion_tokens"}) {
    if (body.has(key)) params.max_tokens = body.get<size_t>(key);
  }
  if (body.get<int64_t>("thinking_token_budget", -1) != -1)
    params.thinking_token_budget = body.get<size_t>("thinking_token_budget");
  params.min_tokens = body.get<size_t>("min_tokens", 0);
  params.stop = body.list<std::string>("stop");
  params.stop_token_ids = body.list<TokenId>("stop_token_ids");
  params.ignore_eos = body.get("ignore_eos", false);
  params.include_stop_str_in_output = body.get("include_stop_str_in_output", false);
  params.skip_special_tokens = body.get("skip_special_tokens", true);
  params.prompt_logprobs = body.get<int64_t>("prompt_logprobs");
  return params;
}

void read_resumed(const JsonFields& body, const Service& service, GenerationRequest& request) {
  constexpr const char* kKey = "resume_token_ids";
  request.resumed = body.list<TokenId>(kKey);
  if (request.resumed.empty()) return;
  if (request.resumed.size() > service.max_model_len())
    body.reject(kKey, "is longer than the model's context");
  if (!request.params.seed && request.params.temperature != 0)
    body.reject(kKey, "needs the 'seed' that its tokens were drawn with");
  if (request.n > 1) body.reject(kKey, "needs 'n' to be 1; choice i has the seed plus i");
  if (request.params.prompt_logprobs || body.get("echo", false))
    body.reject(kKey, "cannot be combined with 'echo' or 'prompt_logprobs'");
}

// The cache travels through the folder that the servers share, and is found there by the prompt.
// So nothing that a request names is ever fetched.
void read_kv_transfer(const JsonFields& body, const Service& service, GenerationRequest& request) {
  const auto params = body.get<JsonFields>("kv_transfer_params");
  if (!params || params->json().empty()) return;
  if (!service.engine.model().options().offload.folder)
    body.reject("kv_transfer_params",
                "needs a --kv-cache-dir that the prefill and decode servers share");
  request.hands_over = params->get("do_remote_decode", false);
}

GenerationRequest read_common(const JsonFields& body, const Service& service) {
  const Settings& settings = service.settings;
  if (service.engine.model().source().pooling)
    reject("this model makes embeddings, and does not generate text");
  GenerationRequest request;
  request.n = body.get<size_t>("n", 1);
  if (body.get<size_t>("best_of", 0) > request.n) body.reject("best_of", "is not supported");
  request.params = read_params(body, service.input_processor());
  request.stream = body.get("stream", false);
  request.stream_interval = body.get("stream_interval", settings.stream_interval);
  request.return_token_ids = body.get("return_token_ids", false);
  request.tokens_as_ids =
      body.get("return_tokens_as_token_ids", settings.return_tokens_as_token_ids);
  read_scheduling(body, request);
  if (request.n < 1 || request.n > kMaxChoices) {
    body.reject("n", fmt::format("must be between 1 and {}", kMaxChoices));
  }
  if (request.n > 1 && request.params.temperature == 0) {
    body.reject("n", "must be 1 when temperature is 0");
  }
  if (const auto options = body.get<JsonFields>("stream_options")) {
    if (!request.stream) body.reject("stream_options", "needs 'stream' to be true");
    request.final_usage = options->get("include_usage", false);
    request.continuous_usage = request.final_usage && options->get("continuous_usage_stats", false);
  }
  read_resumed(body, service, request);
  read_kv_transfer(body, service, request);
  if (settings.force_include_usage) request.final_usage = request.continuous_usage = true;
  if (request.stream && request.params.prompt_logprobs) {
    body.reject("prompt_logprobs", "cannot be streamed");
  }
  return request;
}

void read_echo(const JsonFields& body, const loading::InputProcessor& input_processor,
               GenerationRequest& request) {
  loading::SamplingParams& params = request.params;
  params.prompt_only = params.max_tokens == 0;
  if (!params.prompt_logprobs) params.prompt_logprobs = params.logprobs;
  const Json& given = *body.find("prompt");
  for (size_t i = 0; i < request.prompts.size(); ++i) {
    const Json& prompt = given.is_array() && !given.empty() ? given[i] : given;
    std::string& echo = request.echoes.emplace_back();
    if (request.return_token_ids || !input_processor.has_tokenizer()) continue;
    const bool is_whole = prompt.is_string() && !body.has("truncate_prompt_tokens");
    echo = is_whole ? prompt.get<std::string>()
                    : text::decode(input_processor.tokenizer(), request.prompts[i], false);
  }
}

}  // namespace

size_t GenerationRequest::prompt_tokens() const {
  size_t count = 0;
  for (const std::vector<TokenId>& prompt : prompts) count += prompt.size();
  return count;
}

engine::Request GenerationRequest::choice(size_t index, engine::AdapterPtr adapter) const {
  engine::Request request{.prompt = prompt_of(index),
                          .params = params,
                          .priority = priority,
                          .cache_salt = cache_salt,
                          .adapter = std::move(adapter),
                          .encoder_inputs = encoder_inputs,
                          .is_by_token = is_by_token,
                          .resumed = resumed,
                          .hands_over = hands_over};
  if (!second_texts.empty()) request.second_text = second_texts[index];
  if (auto& seed = request.params.seed) {
    seed = static_cast<int64_t>(static_cast<uint64_t>(*seed) + index % n);
  }
  return request;
}

void read_scheduling(const JsonFields& body, GenerationRequest& request) {
  request.priority = body.get<int64_t>("priority", 0);
  request.cache_salt = body.get<std::string>("cache_salt", "");
  if (body.has("cache_salt") &&
      (request.cache_salt.empty() || request.cache_salt.size() > kMaxSaltBytes)) {
    body.reject("cache_salt", fmt::format("must be 1 to {} bytes long", kMaxSaltBytes));
  }
}

GenerationRequest read_completion(const JsonFields& given, const Service& service) {
  check_fields(given, Dialect::kCompletions);
  const JsonFields body = with_chat_names(given);
  GenerationRequest request = read_common(body, service);
  // An explicit null asks for as many tokens as there is room for.
  if (!body.json().contains("max_tokens") && !body.has("max_completion_tokens")) {
    request.params.max_tokens =
        std::min(request.params.max_tokens.value_or(SIZE_MAX), kDefaultCompletionTokens);
  }
  request.params.logprobs = body.get<int64_t>("logprobs");
  request.prompts = PromptReader(body, service, request.params.max_tokens.value_or(1))
                        .read("prompt", kMaxChoices);
  if (request.choices() > kMaxChoices) {
    body.reject("prompt", fmt::format("asks for {} completions; the limit is {}", request.choices(),
                                      kMaxChoices));
  }
  if (request.prompts.size() > 1 && !request.resumed.empty())
    body.reject("resume_token_ids", "needs a single prompt");
  if (body.get("echo", false)) read_echo(body, service.input_processor(), request);
  limit_copies(body, request);
  read_constraint(body, service, request);
  return request;
}

GenerationRequest read_chat_completion(const JsonFields& given, const Service& service) {
  check_fields(given, Dialect::kChat);
  const JsonFields body = with_chat_names(given);
  GenerationRequest request = read_common(body, service);
  const auto top = body.get<int64_t>("top_logprobs", 0);
  if (body.get("logprobs", false)) {
    request.params.logprobs = top;
  } else if (top != 0) {
    body.reject("top_logprobs", "needs 'logprobs' to be true");
  }
  request.include_reasoning = body.get("include_reasoning", true);

  const Conversation conversation(body, service);
  PromptReader(body, service, request.params.max_tokens.value_or(1))
      .read_into(conversation.prompt, request);
  if (body.get("echo", false)) request.echoes = {conversation.last_own_text};
  limit_copies(body, request);
  read_chat_constraints(body, service, conversation, request);
  // The budget holds whether or not the reasoning is reported as such.
  request.params.reply_format = request.format;
  request.params.reply_format->reasoning = conversation.reasoning;
  return request;
}

}  // namespace isoline::api
