#pragma once

#include "base/digest.h"
#include "server/http/http.h"
#include "server/settings.h"

// Who may call the server.
namespace isoline::server {

class ApiKeys {
 public:
  explicit ApiKeys(const std::vector<std::string>& keys);

  // By a bearer token, or by x-api-key as Anthropic's clients send it. Without keys, always.
  bool admit(const HttpRequest& request) const;

 private:
  std::vector<Digest> digests_;  // Comparing these tells nothing of a key, not even its length.
};

// Adds the headers that a browser needs. Returns true if it has answered a preflight request.
bool apply_cors(const CorsSettings& cors, const HttpRequest& request, Responder& responder);

}  // namespace isoline::server
