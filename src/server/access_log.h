#pragma once

#include "api/call.h"
#include "server/http/http.h"
#include "server/routes.h"

namespace isoline::server {

// Counts a request that is over in the metrics, and logs it. `route` is null if it has none.
void report_exchange(const HttpExchange& exchange, const Route* route, api::Service& service);

}  // namespace isoline::server
