#pragma once

#include "api/memory_budget.h"
#include "api/metrics.h"
#include "api/responder.h"
#include "api/response_store.h"
#include "api/settings.h"
#include "base/json.h"
#include "base/strings.h"
#include "engine/engine.h"

namespace isoline::api {

inline constexpr size_t kMaxRequestValues = 2'000'000;  // Of JSON, in one body.

// What all requests share.
struct Service {
  engine::Engine& engine;
  Settings settings;
  Metrics metrics{engine, settings.model_names.front()};
  MemoryBudget reply_memory{settings.reply_memory_bytes.value_or(spare_memory() / 2)};
  ResponseStore responses{std::min(kMaxStoredBytes, spare_memory() / 8)};

  // A cache that the operator has sized may leave next to nothing on paper.
  size_t spare_memory() const {
    return std::max(engine.executor().plan().left_over, size_t{128} << 20U);
  }
  const loading::InputProcessor& input_processor() const {
    return engine.executor().input_processor();
  }
  size_t max_model_len() const { return engine.executor().plan().max_model_len; }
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
  engine::AdapterPtr adapter;  // Null for the base model.

  void answer(const Json& json) const { responder->send(200, to_text(json)); }
};

}  // namespace isoline::api
