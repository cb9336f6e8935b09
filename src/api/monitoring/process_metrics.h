#pragma once

#include <prometheus/metric_family.h>

#include <vector>

namespace isoline::api {

// The process_* metrics that Prometheus's own clients export.
std::vector<prometheus::MetricFamily> collect_process_metrics();

}  // namespace isoline::api
