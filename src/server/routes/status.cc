// The routes that tell of the server and its model, and the one that empties its cache.

#include <ctime>

#include "base/version.h"
#include "server/http/errors.h"
#include "server/routes/routes.h"

namespace isoline::server {

void report_health(const Call& call) {
  if (const auto failure = call.service.engine.failure()) throw StatusError(503, *failure);
  call.responder->send(200, "");
}

void report_release(const Call& call) { call.answer({{"version", version()}}); }

void report_metrics(const Call& call) {
  call.responder->send_as("text/plain; version=0.0.4; charset=utf-8", 200,
                          call.service.metrics.text());
}

void report_load(const Call& call) {
  call.answer({{"server_load", call.service.engine.load().in_flight()}});
}

void list_models(const Call& call) {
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
  call.answer({{"object", "list"}, {"data", std::move(cards)}});
}

void describe_engine(const Call& call) {
  const engine::Runtime& runtime = call.service.engine.runtime();
  const engine::SamplingParams& params = runtime.input_processor().default_params();
  const engine::Runtime::Verdict& verdict = runtime.verdict();
  const Json self_check = {{"passed", verdict.summary ? Json(true) : Json()},
                           {"summary", verdict.summary.value_or("off")},
                           {"predicts_text", !verdict.near_chance}};
  call.answer(
      {{"version", version()},
       {"device", runtime.device()},
       {"self_check", self_check},
       {"generates", !runtime.source().pooling},
       {"takes_images", runtime.source().model.tower.has_value()},
       {"max_logprobs", runtime.options().max_logprobs},
       {"sampling",
        {{"temperature", params.temperature}, {"top_p", params.top_p}, {"top_k", params.top_k}}}});
}

void reset_prefix_cache(const Call& call) {
  call.service.engine.reset_prefix_cache();
  call.answer({{"success", true}});
}

}  // namespace isoline::server
