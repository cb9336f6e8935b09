#pragma once

#include "api/memory_budget.h"
#include "api/monitoring/metrics.h"
#include "api/monitoring/tracer.h"
#include "api/responder.h"
#include "api/response_store.h"
#include "api/settings.h"
#include "base/json.h"
#include "base/strings.h"
#include "engine/replicas/engine_group.h"

namespace isoline::api {

inline constexpr size_t kMaxRequestValues = 2'000'000;  // Of JSON, in one body.

// What all requests share.
struct Service {
  engine::EngineGroup& engine;
  Settings settings;
  Metrics metrics{engine, settings.model_names.front()};
  std::unique_ptr<Tracer> tracer =
      settings.tracing.endpoint.empty() ? nullptr : std::make_unique<Tracer>(settings.tracing);
  MemoryBudget reply_memory{settings.reply_memory_bytes.value_or(spare_memory() / 2)};
  ResponseStore responses{std::min(kMaxStoredBytes, spare_memory() / 8)};

  // A cache that the operator has sized may leave next to nothing on paper.
  size_t spare_memory() const {
    return std::max(engine.model().plan().left_over, size_t{128} << 20U);
  }
  const loading::InputProcessor& input_processor() const {
    return engine.model().input_processor();
  }
  std::optional<std::string> fingerprint(const engine::AdapterPtr& adapter) const {
    std::optional<std::string> text = settings.fingerprint;
    if (settings.fingerprint_has_hash) *text += short_hex(engine.status().fingerprint.value());
    if (text && adapter) *text += "+" + short_hex(adapter->digest);
    return text;
  }
  size_t max_model_len() const { return engine.model().plan().max_model_len; }
};

// One request to a route. A handler answers it, now or later, or throws.
struct Call {
  Service& service;
  ResponderPtr responder;
  JsonFields body;
  size_t tenant;  // Whose key it has. Tenants see nothing that others have cached or stored.
  std::string id;
  std::string resource;  // What stands for {id} in the route.
  std::string model;     // The name for the reply.
  Progress::Time arrived;
  engine::AdapterPtr adapter;     // Null for the base model.
  std::string query;              // Of the URL.
  std::optional<size_t> replica;  // That the client has asked for.
  TraceContext trace;

  void answer(const Json& json) const { responder->send(200, to_text(json)); }
};

}  // namespace isoline::api
