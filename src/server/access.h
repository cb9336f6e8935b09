#pragma once

#include "api/settings.h"
#include "base/digest.h"
#include "server/http/http.h"

// Who may call the server.
namespace isoline::server {

class ApiKeys {
 public:
  explicit ApiKeys(const api::Settings& settings);

  // The tenant whose key the request has, as a bearer token or in x-api-key as Anthropic's clients
  // send it. Each key is a tenant. Without keys, or if they share, everyone is tenant 0.
  std::optional<size_t> admit(const HttpRequest& request) const;

 private:
  std::vector<Digest> digests_;  // Comparing these tells nothing of a key, not even its length.
  bool share_;
};

// A web page can reach a server on loopback by pointing its own name at 127.0.0.1 (DNS rebinding).
// Throws a 403 if a browser calls such a server by a name that is not known to be its own.
void check_host(const api::Settings& settings, const HttpRequest& request);

// Adds the headers that a browser needs. Returns true if it has answered a preflight request.
bool apply_cors(const api::CorsSettings& cors, const HttpRequest& request,
                api::Responder& responder);

}  // namespace isoline::server
