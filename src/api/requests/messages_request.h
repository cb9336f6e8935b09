#pragma once

#include "base/json_fields.h"

namespace isoline::api {

// A request to Anthropic's /v1/messages, as a chat completion.
Json messages_as_chat(const JsonFields& body);

}  // namespace isoline::api
