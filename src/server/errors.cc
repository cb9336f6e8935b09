#include "server/errors.h"

#include "base/json.h"

namespace isoline::server {

std::string error_body(int status, const std::string& message, const std::string& field) {
  const char* type = "BadRequestError";
  if (status == 404) type = "NotFoundError";
  if (status >= 500) type = "InternalServerError";
  return to_text({{"error",
                   {{"message", message},
                    {"type", type},
                    {"param", field.empty() ? Json() : Json(field)},
                    {"code", status}}}});
}

}  // namespace isoline::server
