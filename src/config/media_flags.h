#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

Flags media_flags(loading::MediaOptions& options);
// vLLM's variables for fetching.
void read_media_environment(loading::MediaOptions& options);

}  // namespace isoline::config
