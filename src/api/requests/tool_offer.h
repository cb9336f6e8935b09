#pragma once

#include "api/settings.h"
#include "base/json_fields.h"

namespace isoline::api {

inline constexpr size_t kMaxTools = 1024;

// The tools that a reply may call.
struct ToolOffer {
  text::Tools tools;
  text::Tools enforced;  // The same, with any object for arguments that need not be valid.
  bool required = false;
  bool named = false;
  bool any_strict = false;
};

// From `tools` and `tool_choice`. None if the reply may call nothing.
std::optional<ToolOffer> read_tool_offer(const JsonFields& body, const Settings& settings);

}  // namespace isoline::api
