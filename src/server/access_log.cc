#include "server/access_log.h"

#include <algorithm>

#include "base/log.h"

namespace isoline::server {

void report_exchange(const HttpExchange& exchange, const Route* route, api::Service& service) {
  constexpr std::array<std::string_view, 5> kProbes{"/health", "/ping", "/metrics", "/load",
                                                    "/version"};
  constexpr std::array<std::string_view, 7> kMethods{"GET",   "HEAD",   "POST",   "PUT",
                                                     "PATCH", "DELETE", "OPTIONS"};
  const bool is_probe = route != nullptr && std::ranges::count(kProbes, route->path) > 0;
  // A client must not be able to make up labels.
  const std::string method =
      std::ranges::count(kMethods, exchange.method) > 0 ? exchange.method : "OTHER";
  const double seconds = exchange.time.seconds();
  if (!is_probe) {
    service.metrics.record_http({route != nullptr ? std::string(route->path) : "none", method,
                                 exchange.status, seconds, exchange.request_bytes,
                                 exchange.response_bytes});
  }

  // The route stands for the path, since a stored response's id is all that guards it.
  const std::string path =
      route != nullptr ? std::string(route->path) : exchange.path.substr(0, 200);
  const api::Settings& settings = service.settings;
  if (!settings.log_access || (is_probe && exchange.status == 200) ||
      std::ranges::count(settings.unlogged_paths, path) > 0)
    return;
  std::string fields =
      Json{{"client", exchange.client},       {"method", method},   {"path", path},
           {"status", exchange.status},       {"seconds", seconds}, {"request_id", exchange.id},
           {"complete", exchange.is_complete}}
          .dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  fields.front() = ',';
  fields.pop_back();
  log::write(
      log::Level::kInfo,
      fmt::format("{} {} {} {} in {:.3f} s{}, id {}", exchange.client, method, path,
                  exchange.status, seconds, exchange.is_complete ? "" : " (cut off)", exchange.id),
      fields);
}

}  // namespace isoline::server
