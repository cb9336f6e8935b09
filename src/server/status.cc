// The routes that tell of the server and its model, and the one that empties its cache.

#include <ctime>

#include "api/errors.h"
#include "base/version.h"
#include "server/routes.h"

namespace isoline::server {

void report_health(const api::Call& call) {
  if (const auto failure = call.service.engine.failure()) throw api::StatusError(503, *failure);
  call.responder->send(200, "");
}

void report_release(const api::Call& call) { call.answer({{"version", version()}}); }

void report_metrics(const api::Call& call) {
  call.responder->send_as("text/plain; version=0.0.4; charset=utf-8", 200,
                          call.service.metrics.text());
}

void report_load(const api::Call& call) {
  call.answer({{"server_load", call.service.engine.load().in_flight()}});
}

static Json model_cards(const api::Call& call) {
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
    add(name, call.service.engine.executor().options().model, nullptr);
  for (const engine::AdapterPtr& adapter : call.service.engine.adapters().list()) {
    add(adapter->source.name, adapter->source.path, adapter->source.parent.value_or(names.front()));
  }
  return cards;
}

void list_models(const api::Call& call) {
  call.answer({{"object", "list"}, {"data", model_cards(call)}});
}

void describe_model(const api::Call& call) {
  for (const Json& card : model_cards(call)) {
    if (card["id"] == call.resource) return call.answer(card);
  }
  throw api::StatusError(404, fmt::format("The model `{:.200}` does not exist.", call.resource),
                         "model");
}

void describe_engine(const api::Call& call) {
  const loading::Executor& executor = call.service.engine.executor();
  const loading::SamplingParams& params = executor.input_processor().default_params();
  const loading::Executor::Verdict& verdict = executor.verdict();
  const Json self_check = {{"passed", verdict.summary ? Json(true) : Json()},
                           {"summary", verdict.summary.value_or("off")},
                           {"predicts_text", !verdict.near_chance}};
  call.answer(
      {{"version", version()},
       {"device", executor.device()},
       {"self_check", self_check},
       {"generates", !executor.source().pooling},
       {"takes_images", executor.source().model.encoder != nullptr},
       {"max_logprobs", executor.options().max_logprobs},
       {"sampling",
        {{"temperature", params.temperature}, {"top_p", params.top_p}, {"top_k", params.top_k}}}});
}

void reset_prefix_cache(const api::Call& call) {
  call.service.engine.reset_prefix_cache();
  call.answer({{"success", true}});
}

}  // namespace isoline::server
