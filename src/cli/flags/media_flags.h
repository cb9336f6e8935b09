#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

Flags media_flags(engine::MediaOptions& options);
// vLLM's variables for fetching.
void read_media_environment(engine::MediaOptions& options);

}  // namespace isoline::cli
