#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/http.h"

namespace isoline::server {

// The routes of vLLM's OpenAI-compatible server. A request may use any of `model_names`, and
// replies use the first.
HttpService openai_api(engine::Engine& engine, std::vector<std::string> model_names);

}  // namespace isoline::server
