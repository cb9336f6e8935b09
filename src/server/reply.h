#pragma once

#include <memory>

#include "engine/engine.h"
#include "server/http.h"
#include "server/requests.h"

namespace isoline::server {

enum class Endpoint : uint8_t { kCompletions, kChat };

// Submits every choice of a request and answers as the tokens come, streaming or whole. Throws an
// InputError, with nothing submitted or sent, if the engine would refuse any of them.
void start_reply(Endpoint endpoint, GenerationRequest request, const std::string& model_name,
                 engine::Engine& engine, const std::shared_ptr<Responder>& responder);

}  // namespace isoline::server
