#pragma once

#include "config/flag.h"

namespace isoline::config {

// Those of vLLM's engine flags that are moot or refused.
Flags inert_engine_flags();
// Likewise for its server.
Flags inert_server_flags();

// Logs those of vLLM's and its libraries' variables that are set and have no effect.
void report_inert_variables();

}  // namespace isoline::config
