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
  changed_.notify_all();
  on_abort();
}

std::optional<std::string> Group::failure() const {
  return failed_ ? std::optional(reason_) : std::nullopt;
}

void Group::throw_if_failed() const {
  if (failed_) throw Error(reason_);
}

bool Group::await_failure(const std::stop_token& stop) const {
  std::unique_lock lock(mutex_);
  return changed_.wait(lock, stop, [&] { return failed_.load(); });
}

}  // namespace isoline::collective
