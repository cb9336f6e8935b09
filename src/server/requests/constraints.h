#pragma once

#include "server/requests/requests.h"

// What a request allows the model to say: its tools, and its structured output in any spelling.
namespace isoline::server {

// For a completion, which has neither reasoning nor tools.
void read_constraint(const JsonFields& body, const Service& service, GenerationRequest& request);

// Sets the request's grammar and the format of its reply.
void read_chat_constraints(const JsonFields& body, const Service& service,
                           text::Reasoning reasoning, GenerationRequest& request);

}  // namespace isoline::server
