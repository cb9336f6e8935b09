#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

// --device, and what goes with an accelerator.
Flags device_flags(loading::Options& options);

// NxD Inference's names. They are keys of its config too.
Flags bucket_flags(backends::DeviceOptions& options);

}  // namespace isoline::config
