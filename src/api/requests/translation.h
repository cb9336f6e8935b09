#pragma once

#include "base/json_fields.h"

// What the APIs that are put as chat completions have in common.
namespace isoline::api {

// Copies those of the members that are set.
void copy_members(const JsonFields& from, std::initializer_list<const char*> keys, Json& to);

// A tool as chat completions list it.
Json function_tool(const JsonFields& tool, const char* schema_key);

// For a tool that the client runs, and that an API knows by its type alone: its description and
// parameters, and for Responses the items of its calls. Null for any other type.
const Json* find_client_tool(std::string_view type);

}  // namespace isoline::api
