#pragma once

#include <functional>
#include <string>

#include "base/error.h"

namespace isoline::test {

// The message of the error that `action` throws. An exception of any other type escapes.
template <typename Expected = Error>
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace isoline::test
