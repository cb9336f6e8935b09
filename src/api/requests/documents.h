#pragma once

#include <string>

#include "base/json_fields.h"

// Documents in messages, as text for the prompt.
namespace isoline::api {

// OpenAI's `file` or `input_file`, which must hold plain text.
std::string read_file_part(const JsonFields& file);

// What precedes the text of Anthropic's `document` or `search_result`, and what follows it.
std::string document_opening(const JsonFields& document);
inline constexpr const char* kDocumentClose = "</document>";

}  // namespace isoline::api
