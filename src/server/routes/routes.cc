#include "server/routes/routes.h"

#include <ctime>

#include "base/json.h"
#include "base/version.h"
#include "server/conversation.h"
#include "server/errors.h"
#include "text/detokenizer.h"

namespace isoline::server {
namespace {

void answer(const Call& call, const Json& body) { call.responder->send(200, to_text(body)); }

void health(const Call& call) {
  if (const auto failure = call.service.engine.runtime().ranks().failure()) {
    throw StatusError(503, *failure);
  }
  call.responder->send(200, "");
}

void release(const Call& call) { answer(call, {{"version", version()}}); }

void metrics(const Call& call) {
  call.responder->send_as("text/plain; version=0.0.4; charset=utf-8", 200,
                          call.service.metrics.text());
}

void load(const Call& call) {
  answer(call, {{"server_load", call.service.engine.load().in_flight()}});
}

void models(const Call& call) {
  static const std::time_t kCreated = std::time(nullptr);
  Json cards = Json::array();
  const auto add = [&](const std::string& name, const std::string& root, const Json& parent) {
    cards.push_back({{"id", name},
                     {"object", "model"},
                     {"created", kCreated},
                     {"owned_by", "isoline"},
                     {"root", root},
                     {"parent", parent},
                     {"max_model_len", call.service.max_model_len()},
                     {"permission", Json::array()}});
  };
  const std::vector<std::string>& names = call.service.settings.model_names;
  for (const std::string& name : names)
    add(name, call.service.engine.runtime().options().model, nullptr);
  for (const engine::AdapterPtr& adapter : call.service.engine.adapters().list()) {
    add(adapter->source.name, adapter->source.path, adapter->source.parent.value_or(names.front()));
  }
  answer(call, {{"object", "list"}, {"data", std::move(cards)}});
}

void tokenize(const Call& call) {
  const JsonFields& body = call.body;
  const text::Tokenizer& tokenizer = call.service.language().tokenizer();
  const bool is_chat = body.has("messages");
  const std::vector<TokenId> tokens =
      all_tokens(is_chat ? Conversation(body, call.service).prompt
                         : engine::VisualText{body.require<std::string>("prompt")},
                 call.service, body.get("add_special_tokens", !is_chat));
  Json names;
  if (body.get("return_token_strs", false)) {
    names = Json::array();
    for (const TokenId token : tokens) names.push_back(tokenizer.name_of(token));
  }
  answer(call, {{"count", tokens.size()},
                {"max_model_len", call.service.max_model_len()},
                {"tokens", tokens},
                {"token_strs", std::move(names)}});
}

void detokenize(const Call& call) {
  if (!call.body.has("tokens")) call.body.reject("tokens", "is missing");
  const auto tokens = call.body.list<TokenId>("tokens");
  const text::Tokenizer& tokenizer = call.service.language().tokenizer();
  engine::check_token_ids(
      tokens, std::max(tokenizer.size(), call.service.engine.runtime().vocabulary_size()),
      "tokens");
  answer(call, {{"prompt", text::decode(tokenizer, tokens, false)}});
}

// SageMaker's one route for everything.
void invoke(const Call& call) {
  if (call.service.engine.runtime().source().pooling) return embed(call);
  call.body.has("messages") ? chat(call) : complete(call);
}

void reset_prefix_cache(const Call& call) {
  call.service.engine.reset_prefix_cache();
  answer(call, {{"success", true}});
}

}  // namespace

std::vector<Route> routes_of(const Settings& settings) {
  using enum Route::Access;
  using enum Route::Cost;
  std::vector<Route> routes{
      {"GET", "/", kOpen, kQuick, send_page_file, "A page to chat in"},
      {"GET", "/page/{id}", kOpen, kQuick, send_page_file, "A file of that page"},
      {"GET", "/health", kOpen, kQuick, health, "200 while the server takes requests"},
      {"GET", "/ping", kOpen, kQuick, health, "The same as /health"},
      {"POST", "/ping", kOpen, kQuick, health, "The same as /health"},
      {"GET", "/metrics", kOpen, kQuick, metrics, "Prometheus metrics"},
      {"GET", "/openapi.json", kOpen, kQuick, describe_api, "This description"},
      {"GET", "/version", kKeyed, kQuick, release, "The release"},
      {"GET", "/about", kKeyed, kQuick, describe_engine, "The device and the self-check's result"},
      {"GET", "/load", kKeyed, kQuick, load, "How many sequences are in flight"},
      {"GET", "/v1/models", kKeyed, kQuick, models, "The names that requests may use"},
      {"POST", "/tokenize", kKeyed, kText, tokenize, "Turn text into tokens", "Tokenize"},
      {"POST", "/detokenize", kKeyed, kText, detokenize, "Turn tokens into text", "Detokenize"},
      {"POST", "/v1/completions", kKeyed, kModel, complete, "Continue a text", "Completion"},
      {"POST", "/v1/chat/completions", kKeyed, kModel, chat, "Answer a conversation", "Chat"},
      {"POST", "/v1/embeddings", kKeyed, kModel, embed, "Embed texts", "Embedding"},
      {"POST", "/invocations", kKeyed, kModel, invoke, "Any of those three", "Invocation"},
      {"POST", "/v1/responses", kKeyed, kModel, create_response, "Make a response", "Response"},
      {"GET", "/v1/responses/{id}", kKeyed, kText, get_response, "Fetch a stored response"},
      {"DELETE", "/v1/responses/{id}", kKeyed, kText, delete_response, "Forget a response"},
      {"POST", "/v1/responses/{id}/cancel", kKeyed, kText, cancel_response, "Stop a response"},
      {"POST", "/v1/messages", kKeyed, kModel, create_message, "Anthropic's API", "Message"},
      {"POST", "/v1/messages/count_tokens", kKeyed, kText, count_message_tokens,
       "Count a prompt's tokens", "CountTokens"},
  };
  if (settings.update_adapters) {
    routes.push_back({"POST", "/v1/load_lora_adapter", kKeyed, kText, load_adapter,
                      "Load or replace an adapter", "LoadAdapter"});
    routes.push_back({"POST", "/v1/unload_lora_adapter", kKeyed, kText, unload_adapter,
                      "Unload an adapter", "UnloadAdapter"});
  }
  if (settings.dev_mode) {
    routes.push_back({"POST", "/reset_prefix_cache", kKeyed, kQuick, reset_prefix_cache,
                      "Forget every cached prefix"});
  }
  return routes;
}

}  // namespace isoline::server
