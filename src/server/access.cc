#include "server/access.h"

#include <algorithm>

#include "base/strings.h"
#include "server/http/errors.h"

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

}  // namespace

ApiKeys::ApiKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) digests_.push_back(Hasher().add(key).finish());
}

bool ApiKeys::admit(const HttpRequest& request) const {
  if (digests_.empty()) return true;
  constexpr std::string_view kScheme = "bearer ";
  const std::string authorization = request.header("authorization");
  const bool is_bearer = ascii_lower(authorization.substr(0, kScheme.size())) == kScheme;
  unsigned matches = 0;
  for (const std::string& offered :
       {is_bearer ? authorization.substr(kScheme.size()) : "", request.header("x-api-key")}) {
    const Digest digest = Hasher().add(offered).finish();
    for (const Digest& key : digests_) matches += equal_in_constant_time(digest, key) ? 1 : 0;
  }
  return matches > 0;
}

bool apply_cors(const CorsSettings& cors, const HttpRequest& request, Responder& responder) {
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
    responder.send(400, error_body(400,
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
