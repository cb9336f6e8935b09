#pragma once

#include "engine/engine.h"
#include "server/http/http.h"
#include "server/settings.h"

namespace isoline::server {

// The routes of vLLM's server.
HttpService make_api(engine::Engine& engine, Settings settings);

}  // namespace isoline::server
