#pragma once

#include "api/requests/conversation.h"
#include "api/requests/requests.h"

// What a request allows the model to say: its tools, and its structured output in any spelling.
namespace isoline::api {

// For a completion, which has neither reasoning nor tools.
void read_constraint(const JsonFields& body, const Service& service, GenerationRequest& request);

// Sets the request's grammar and the format of its reply.
void read_chat_constraints(const JsonFields& body, const Service& service,
                           const Conversation& conversation, GenerationRequest& request);

// For a caller without a request body. The reply follows `json_schema`, unless that is empty.
void constrain_reply(std::string_view json_schema, text::Reasoning reasoning,
                     const Service& service, loading::SamplingParams& params);

}  // namespace isoline::api
