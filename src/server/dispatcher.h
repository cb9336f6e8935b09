#pragma once

#include "api/settings.h"
#include "engine/engine.h"
#include "server/http/http.h"

namespace isoline::server {

// The routes of vLLM's server.
HttpService make_dispatcher(engine::Engine& engine, api::Settings settings);

}  // namespace isoline::server
