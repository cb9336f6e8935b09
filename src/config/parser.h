#pragma once

#include <optional>

#include "base/json_fields.h"
#include "config/flag.h"

namespace isoline::config {

// Reads a command line as vLLM does, with any --config file, and sets the flags in the table's
// order. Throws a UsageError.
void parse_flags(const Flags& flags, std::span<const std::string> arguments);

// Likewise, for the members of an object, as a config file has them.
void parse_keywords(const Flags& flags, const Json& keywords);

// Whether one of these arguments, other than a flag's value, is -h, --help or --help=TOPIC. Gives
// the topic.
std::optional<std::string> asks_for_help(const Flags& flags,
                                         std::span<const std::string> arguments);

}  // namespace isoline::config
