#pragma once

#include "api/settings.h"
#include "engine/replicas/engine_group.h"
#include "server/http/http.h"

namespace isoline::server {

// The routes of vLLM's server.
HttpService make_dispatcher(engine::EngineGroup& engine, api::Settings settings);

}  // namespace isoline::server
