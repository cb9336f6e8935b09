#pragma once

#include <optional>
#include <set>

#include "api/settings.h"
#include "base/json_fields.h"
#include "text/reply_grammar.h"

namespace isoline::api {

inline constexpr size_t kMaxTools = 1024;
// The format of forced calls, where neither the flags nor the template name one.
inline constexpr const char* kPlainCalls = "llama3_json";
// A custom tool takes free text. To the model it is a function with this one parameter.
inline constexpr const char* kCustomInput = "input";

// The tools that a reply may call.
struct ToolOffer {
  text::Tools tools;
  text::Tools enforced;  // The same, with any object for arguments that need not be valid.
  std::set<std::string> custom;
  text::StringGrammars grammars;  // Of custom tools.
  bool required = false;
  bool named = false;
  bool needs_grammar = false;
};

// From `tools` and `tool_choice`. None if the reply may call nothing.
std::optional<ToolOffer> read_tool_offer(const JsonFields& body, const Settings& settings,
                                         const text::CallFormat* format);

// `tools` as a chat template takes them. Null if there are none.
Json tools_as_functions(const JsonFields& body);

// A custom tool's text, from the arguments of its function. They may have been cut short.
std::string custom_input(const std::string& arguments);

}  // namespace isoline::api
