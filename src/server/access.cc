#include "server/access.h"

#include <arpa/inet.h>

#include <algorithm>

#include "api/errors.h"
#include "base/strings.h"

namespace isoline::server {
namespace {

bool lists(const std::vector<std::string>& allowed, std::string_view item) {
  return std::ranges::any_of(allowed, [&](const std::string& entry) {
    return entry == "*" || ascii_lower(entry) == ascii_lower(item);
  });
}

bool lists_headers(const std::vector<std::string>& allowed, const std::string& names) {
  return std::ranges::all_of(split(names, ", \t"), [&](std::string_view name) {
    return lists(allowed, name) ||
           lists({"accept", "accept-language", "content-language", "content-type"}, name);
  });
}

// From "https://name:port" or "name:port".
std::string host_name_in(std::string_view address) {
  if (const size_t scheme = address.find("://"); scheme != address.npos)
    address.remove_prefix(scheme + 3);
  if (const size_t port = address.rfind(':'); !address.ends_with(']'))
    address = address.substr(0, port);
  return ascii_lower(trim(address, "[]."));
}

bool is_numeric_address(const std::string& name) {
  in6_addr address{};
  return ::inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         ::inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

// Every POST from a page has an Origin. A GET from its own site has none.
bool is_from_browser(const HttpRequest& request) {
  return request.headers.contains("origin") || request.headers.contains("referer") ||
         (request.header("user-agent").starts_with("Mozilla/") &&
          request.headers.contains("accept-language"));
}

}  // namespace

ApiKeys::ApiKeys(const api::Settings& settings) : share_(settings.share_between_keys) {
  for (const std::string& key : settings.api_keys) digests_.push_back(Hasher().add(key).finish());
}

std::optional<size_t> ApiKeys::admit(const HttpRequest& request) const {
  if (digests_.empty()) return 0;
  constexpr std::string_view kScheme = "bearer ";
  const std::string authorization = request.header("authorization");
  const bool is_bearer = ascii_lower(authorization.substr(0, kScheme.size())) == kScheme;
  std::optional<size_t> tenant;
  for (const std::string& offered :
       {request.header("x-api-key"), is_bearer ? authorization.substr(kScheme.size()) : ""}) {
    const Digest digest = Hasher().add(offered).finish();
    size_t own = 0;  // The same on every server, since they may share offloaded prefixes.
    std::memcpy(&own, digest.data(), sizeof own);
    for (const Digest& key : digests_) {
      if (equal_in_constant_time(digest, key)) tenant = share_ ? 0 : own;
    }
  }
  return tenant;
}

void check_host(const api::Settings& settings, const HttpRequest& request) {
  if (!settings.local_name || !is_from_browser(request)) return;
  const std::string name = host_name_in(request.header("host"));
  const auto is_named = [&](const std::string& origin) { return host_name_in(origin) == name; };
  if (is_numeric_address(name) || name == "localhost" || name.ends_with(".localhost") ||
      is_named(*settings.local_name) || std::ranges::any_of(settings.cors.origins, is_named) ||
      lists(settings.cors.origins, request.header("origin"))) {
    return;
  }
  throw api::StatusError(403, fmt::format("a browser may not call this server '{:.255}'; list that "
                                          "site in --allowed-origins, or set --api-key",
                                          name));
}

bool apply_cors(const api::CorsSettings& cors, const HttpRequest& request,
                api::Responder& responder) {
  const std::string origin = request.header("origin");
  if (origin.empty()) return false;
  const bool welcome = lists(cors.origins, origin);
  const bool to_all = !cors.credentials && std::ranges::count(cors.origins, "*") > 0;
  if (!to_all) responder.add_header("Vary", "Origin");
  if (welcome) {
    responder.add_header("Access-Control-Allow-Origin", to_all ? "*" : origin);
    responder.add_header("Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
    if (cors.credentials) responder.add_header("Access-Control-Allow-Credentials", "true");
  }

  const std::string method = request.header("access-control-request-method");
  const std::string headers = request.header("access-control-request-headers");
  if (request.method != "OPTIONS" || method.empty()) return false;
  if (!welcome || !lists(cors.methods, method) || !lists_headers(cors.headers, headers)) {
    responder.send(400,
                   api::error_body(400,
                                   "this origin, method or header is not allowed; see "
                                   "--allowed-origins, --allowed-methods and --allowed-headers"));
    return true;
  }
  responder.add_header("Access-Control-Allow-Methods", method);
  if (!headers.empty()) responder.add_header("Access-Control-Allow-Headers", headers);
  responder.add_header("Access-Control-Max-Age", "600");
  responder.send_as("text/plain", 200, "OK");
  return true;
}

}  // namespace isoline::server
