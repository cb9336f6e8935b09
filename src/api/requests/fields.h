#pragma once

#include "base/json_fields.h"

// One table of the fields that OpenAI's, Anthropic's and vLLM's APIs define. Each is honoured or
// refused on every route, unless it cannot change a reply. Those, and unknown ones, are ignored.
namespace isoline::api {

enum class Dialect : uint8_t { kCompletions, kChat, kResponses, kMessages };

// Throws for a field that the route does not honour, unless its value asks for nothing.
void check_fields(const JsonFields& body, Dialect dialect);

// Adds to a chat completion the fields that mean the same on every route, under chat's names.
void copy_settings(const JsonFields& body, Json& chat);
// The same, for a body that is a completion or a chat completion already.
JsonFields with_chat_names(const JsonFields& body);

}  // namespace isoline::api
