#pragma once

#include "config/flag.h"

namespace isoline::config {

// The flags that are honoured; with `all`, also those that are moot or refused.
std::string flags_as_help(const Flags& flags, bool all);

// All of them, as the sections of a reference page.
std::string flags_as_markdown(const Flags& flags);

}  // namespace isoline::config
