#pragma once

#include <optional>

#include "api/requests/responses_tools.h"

namespace isoline::api {

// A call as an item of a response, without its id and status. None if the tool's item cannot hold
// these arguments, as when they were cut short.
std::optional<Json> call_item(const ResponsesTools::Tool& tool, const std::string& call_id,
                              const std::string& arguments);

}  // namespace isoline::api
