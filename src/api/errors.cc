#include "api/errors.h"

#include "base/json.h"

namespace isoline::api {

std::string error_body(int status, const std::string& message, const std::string& field) {
  const char* type = status >= 500 ? "InternalServerError" : "BadRequestError";
  if (status == 403) type = "PermissionDeniedError";
  if (status == 404) type = "NotFoundError";
  if (status == 503) type = "ServiceUnavailableError";
  return to_text({{"error",
                   {{"message", message},
                    {"type", type},
                    {"param", field.empty() ? Json() : Json(field)},
                    {"code", status}}}});
}

std::string anthropic_error_body(int status, const std::string& message) {
  const char* type = status >= 500 ? "api_error" : "invalid_request_error";
  if (status == 401) type = "authentication_error";
  if (status == 403) type = "permission_error";
  if (status == 404) type = "not_found_error";
  if (status == 503) type = "overloaded_error";
  return to_text({{"type", "error"}, {"error", {{"type", type}, {"message", message}}}});
}

}  // namespace isoline::api
