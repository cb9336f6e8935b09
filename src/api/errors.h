#pragma once

#include <string>

#include "base/error.h"

namespace isoline::api {

inline constexpr std::string_view kShuttingDown = "the server is shutting down";

// A refusal whose status is not the 400 of an ordinary InputError.
class StatusError : public InputError {
 public:
  StatusError(int status, const std::string& message, std::string field = {})
      : InputError(message, std::move(field)), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

// In vLLM's shape.
std::string error_body(int status, const std::string& message, const std::string& field = {});
std::string anthropic_error_body(int status, const std::string& message);

}  // namespace isoline::api
