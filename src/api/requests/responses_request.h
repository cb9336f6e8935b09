#pragma once

#include "api/requests/responses_tools.h"

namespace isoline::api {

// The request's `input`, as a list of items.
Json input_items(const JsonFields& body);

// A request to /v1/responses, as a chat completion. `items` holds the whole conversation.
Json response_as_chat(const JsonFields& body, const Json& items, ResponsesTools& tools);

}  // namespace isoline::api
