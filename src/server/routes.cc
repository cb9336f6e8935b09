#include "server/routes.h"

#include "api/handlers/handlers.h"

namespace isoline::server {
namespace {

// SageMaker's one route for everything.
void invoke(const api::Call& call) {
  if (const auto& pooling = call.service.engine.executor().source().pooling) {
    if (call.body.has("query")) return api::rerank(call);
    if (call.body.has("queries") || call.body.has("text_1")) return api::score(call);
    return pooling->labels.empty() ? api::embed(call) : api::classify(call);
  }
  call.body.has("messages") ? api::chat(call) : api::complete(call);
}

}  // namespace

std::vector<Route> routes_of(const api::Settings& settings) {
  using enum Route::Access;
  using enum Route::Cost;
  std::vector<Route> routes{
      {"GET", "/", kOpen, kQuick, send_page_file, "A page to chat in"},
      {"GET", "/page/{id}", kOpen, kQuick, send_page_file, "A file of that page"},
      {"GET", "/health", kOpen, kQuick, report_health, "200 while the server takes requests"},
      {"GET", "/ping", kOpen, kQuick, report_health, "The same as /health"},
      {"POST", "/ping", kOpen, kQuick, report_health, "The same as /health"},
      {"GET", "/metrics", kOpen, kQuick, report_metrics, "Prometheus metrics"},
      {"GET", "/openapi.json", kOpen, kQuick, describe_api, "This description"},
      {"GET", "/version", kKeyed, kQuick, report_release, "The release"},
      {"GET", "/about", kKeyed, kQuick, describe_engine, "The device and the self-check's result"},
      {"GET", "/load", kKeyed, kQuick, report_load, "How many sequences are in flight"},
      {"GET", "/v1/models", kKeyed, kQuick, list_models, "The names that requests may use"},
      {"GET", "/v1/models/{id}", kKeyed, kQuick, describe_model, "One of them"},
      {"GET", "/tokenizer_info", kKeyed, kText, api::describe_tokenizer,
       "The tokenizer's settings and the chat template"},
      {"POST", "/tokenize", kKeyed, kText, api::tokenize, "Turn text into tokens", "Tokenize"},
      {"POST", "/detokenize", kKeyed, kText, api::detokenize, "Turn tokens into text",
       "Detokenize"},
      {"POST", "/v1/completions", kKeyed, kModel, api::complete, "Continue a text", "Completion"},
      {"POST", "/v1/chat/completions", kKeyed, kModel, api::chat, "Answer a conversation", "Chat"},
      {"POST", "/v1/embeddings", kKeyed, kModel, api::embed, "Embed texts", "Embedding"},
      {"POST", "/pooling", kKeyed, kModel, api::pool, "The model's vector for texts", "Embedding"},
      {"POST", "/classify", kKeyed, kModel, api::classify, "Classify texts", "Embedding"},
      {"POST", "/score", kKeyed, kModel, api::score, "Score pairs of texts", "Score"},
      {"POST", "/v1/score", kKeyed, kModel, api::score, "The same as /score", "Score"},
      {"POST", "/rerank", kKeyed, kModel, api::rerank, "Order documents for a query", "Rerank"},
      {"POST", "/v1/rerank", kKeyed, kModel, api::rerank, "The same as /rerank", "Rerank"},
      {"POST", "/v2/rerank", kKeyed, kModel, api::rerank, "The same as /rerank", "Rerank"},
      {"POST", "/invocations", kKeyed, kModel, invoke, "Any of those, by the body", "Invocation"},
      {"POST", "/v1/responses", kKeyed, kModel, api::create_response, "Make a response",
       "Response"},
      {"POST", "/v1/responses/input_tokens", kKeyed, kText, api::count_response_tokens,
       "Count a response's input tokens", "Response"},
      {"GET", "/v1/responses/{id}", kKeyed, kText, api::get_response, "Fetch a stored response"},
      {"DELETE", "/v1/responses/{id}", kKeyed, kText, api::delete_response, "Forget a response"},
      {"POST", "/v1/responses/{id}/cancel", kKeyed, kText, api::cancel_response, "Stop a response"},
      {"POST", "/v1/messages", kKeyed, kModel, api::create_message, "Anthropic's API", "Message"},
      {"POST", "/v1/messages/count_tokens", kKeyed, kText, api::count_message_tokens,
       "Count a prompt's tokens", "CountTokens"},
  };
  if (settings.update_adapters) {
    routes.push_back({"POST", "/v1/load_lora_adapter", kKeyed, kText, api::load_adapter,
                      "Load or replace an adapter", "LoadAdapter"});
    routes.push_back({"POST", "/v1/unload_lora_adapter", kKeyed, kText, api::unload_adapter,
                      "Unload an adapter", "UnloadAdapter"});
  }
  if (settings.dev_mode) {
    routes.push_back({"POST", "/reset_prefix_cache", kKeyed, kQuick, reset_prefix_cache,
                      "Forget every cached prefix"});
  }
  return routes;
}

}  // namespace isoline::server
