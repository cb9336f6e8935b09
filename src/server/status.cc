// The routes that tell of the server and its model.

#include <ctime>

#include "api/errors.h"
#include "base/version.h"
#include "engine/events/cache_events.h"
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
  call.answer({{"server_load", call.service.engine.in_flight()}});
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
    add(name, call.service.engine.model().options().model, nullptr);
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
  const loading::ServedModel& model = call.service.engine.model();
  const loading::SamplingParams& params = model.input_processor().default_params();
  const engine::EngineGroup::Status status = call.service.engine.status();
  const loading::Executor::Verdict& verdict = status.verdict;
  const Json self_check = {{"passed", verdict.summary ? Json(true) : Json()},
                           {"summary", verdict.summary.value_or("off")},
                           {"predicts_text", !verdict.near_chance}};
  call.answer(
      {{"version", version()},
       {"device", status.device},
       {"self_check", self_check},
       {"generates", !model.source().pooling},
       {"labels",
        model.source().pooling ? model.source().pooling->labels : std::vector<std::string>()},
       {"takes_images", model.source().model.encoder != nullptr},
       {"max_logprobs", model.options().max_logprobs},
       {"sampling",
        {{"temperature", params.temperature}, {"top_p", params.top_p}, {"top_k", params.top_k}}}});
}

void describe_worker(const api::Call& call) {
  call.answer({{"model_id", call.model},
               {"kv_block_size", engine::event_block_size(call.service.engine.model().options())}});
}

void list_event_sources(const api::Call& call) {
  Json sources = Json::object();
  for (const loading::KvEventsOptions& source : call.service.engine.event_sources()) {
    const std::string replica = std::to_string(sources.size());
    sources[replica] = {
        {"enable_kv_cache_events", true},
        {"publisher", "zmq"},
        {"encoding", "msgpack"},
        {"schema_version", 1},
        {"endpoint", *source.endpoint},
        {"replay_endpoint", source.replay_endpoint ? Json(*source.replay_endpoint) : Json()},
        {"topic", source.topic},
        {"buffer_steps", source.buffer_steps},
        {"hwm", source.hwm}};
  }
  call.answer(sources);
}

}  // namespace isoline::server
