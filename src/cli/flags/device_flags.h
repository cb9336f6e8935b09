#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

// --device, and what goes with an accelerator.
Flags device_flags(engine::Options& options);

// NxD Inference's names. They are keys of its config too.
Flags bucket_flags(backends::DeviceOptions& options);

}  // namespace isoline::cli
