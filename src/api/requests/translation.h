#pragma once

#include "api/requests/requests.h"

// What the APIs that are put as chat completions have in common.
namespace isoline::api {

// Reads a request of another API that has been put as a chat completion. Their agents send system
// messages anywhere, so those are merged if the template refuses them.
GenerationRequest read_translated(Json chat, const Service& service);
loading::MultiModalText translated_prompt(Json chat, const Service& service);

// Copies those of the members that are set.
void copy_members(const JsonFields& from, std::initializer_list<const char*> keys, Json& to);

// A tool as chat completions list it.
Json function_tool(const JsonFields& tool, const char* schema_key);

}  // namespace isoline::api
