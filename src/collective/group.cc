#include "collective/group.h"

#include "base/error.h"

namespace isoline::collective {

void Group::abort(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (failed_) return;
    reason_ = reason;
    failed_ = true;
  }
  on_abort();
}

std::optional<std::string> Group::failure() const {
  return failed_ ? std::optional(reason_) : std::nullopt;
}

void Group::throw_if_failed() const {
  if (failed_) throw Error(reason_);
}

}  // namespace isoline::collective
