#pragma once

#include "api/requests/requests.h"

// vLLM's requests of tokens in and tokens out: the /render routes write them, and
// /inference/v1/generate reads them.
namespace isoline::api {

// For one prompt of a request that was read from `body`, which is a completion or a chat
// completion.
Json render_generate(const JsonFields& body, const GenerationRequest& request, size_t prompt,
                     const Call& call);
GenerationRequest read_generate(const JsonFields& body, const Service& service);

}  // namespace isoline::api
