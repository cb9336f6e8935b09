#include "server/routes.h"

#include "api/handlers/handlers.h"

namespace isoline::server {
namespace {

// SageMaker's one route for everything.
void invoke(const api::Call& call) {
  if (const auto& pooling = call.service.engine.model().source().pooling) {
    if (call.body.has("query")) return api::rerank(call);
    if (call.body.has("queries") || call.body.has("text_1")) return api::score(call);
    return pooling->labels.empty() ? api::embed(call) : api::classify(call);
  }
  call.body.has("messages") ? api::chat(call) : api::complete(call);
}

std::vector<Route> training_routes() {
  using enum Route::Access;
  using enum Route::Cost;
  return {
      {"POST", "/reset_prefix_cache", kKeyed, kText, reset_prefix_cache,
       "Forget every cached prefix"},
      {"POST", "/pause", kKeyed, kText, pause_engine, "Stop generating"},
      {"POST", "/resume", kKeyed, kText, resume_engine, "Go on after a pause"},
      {"GET", "/is_paused", kKeyed, kQuick, report_paused, "Whether the engine is paused"},
      {"POST", "/sleep", kKeyed, kText, put_to_sleep, "Pause, and free the weights and the cache"},
      {"POST", "/wake_up", kKeyed, kText, wake_engine, "Load the weights again"},
      {"GET", "/is_sleeping", kKeyed, kQuick, report_sleeping, "Whether the engine is asleep"},
      {"GET", "/get_world_size", kKeyed, kQuick, report_world_size, "How many ranks there are"},
      {"POST", "/update_weights", kKeyed, kText, update_weights, "Serve the weights in a folder",
       "UpdateWeights"},
      {"POST", "/collective_rpc", kKeyed, kText, call_workers, "The same, as reload_weights",
       "Rpc"},
  };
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
      {"GET", "/get_server_info", kKeyed, kQuick, describe_worker,
       "The model and its block size, for vllm-router"},
      {"GET", "/kv_event_sources", kKeyed, kQuick, list_event_sources,
       "Where KV events are published"},
      {"GET", "/v1/models", kKeyed, kQuick, list_models, "The names that requests may use"},
      {"GET", "/v1/models/{id}", kKeyed, kQuick, describe_model, "One of them"},
      {"GET", "/tokenizer_info", kKeyed, kText, api::describe_tokenizer,
       "The tokenizer's settings and the chat template"},
      {"POST", "/tokenize", kKeyed, kText, api::tokenize, "Turn text into tokens", "Tokenize"},
      {"POST", "/detokenize", kKeyed, kText, api::detokenize, "Turn tokens into text",
       "Detokenize"},
      {"POST", "/v1/completions", kKeyed, kModel, api::complete, "Continue a text", "Completion"},
      {"POST", "/v1/chat/completions", kKeyed, kModel, api::chat, "Answer a conversation", "Chat"},
      {"POST", "/inference/v1/generate", kKeyed, kModel, api::generate,
       "Continue tokens with tokens", "Generate"},
      {"POST", "/v1/completions/render", kKeyed, kText, api::render_completion,
       "Turn a completion into requests for that", "Completion"},
      {"POST", "/v1/chat/completions/render", kKeyed, kText, api::render_chat,
       "Likewise a conversation", "Chat"},
      {"POST", "/v1/responses/render", kKeyed, kText, api::render_response, "Likewise a response",
       "Response"},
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
  if (settings.dev_mode) std::ranges::copy(training_routes(), std::back_inserter(routes));
  return routes;
}

}  // namespace isoline::server
