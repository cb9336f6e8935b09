#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace isoline {

// A failure to show to the user as it stands: the message names the file, tensor or number.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A failure caused by what the caller supplied, so that a server answers 400 rather than 500.
class InputError : public Error {
 public:
  explicit InputError(const std::string& message, std::string field = {})
      : Error(message), field_(std::move(field)) {}

  // The offending field, or empty when no single field is to blame.
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace isoline
