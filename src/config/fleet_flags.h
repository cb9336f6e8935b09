#pragma once

#include "api/settings.h"
#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

// Replicas, offloaded prefixes, KV events and sleep.
Flags fleet_flags(loading::Options& options);

// The access log and traces.
Flags monitoring_flags(api::Settings& settings);
// OpenTelemetry's own variables.
void read_tracing_environment(api::TracingSettings& tracing);

}  // namespace isoline::config
