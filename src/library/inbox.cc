#include "library/inbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <system_error>
#include <utility>

namespace isoline::library {

Inbox::Inbox() : event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (event_ < 0) fail("cannot open a descriptor: {}", std::generic_category().message(errno));
}

Inbox::~Inbox() { ::close(event_); }

void Inbox::put(Letter letter) {
  const std::lock_guard lock(mutex_);
  if (letters_.empty()) ::eventfd_write(event_, 1);
  letters_.push_back(std::move(letter));
}

std::vector<Inbox::Letter> Inbox::take() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  ::eventfd_read(event_, &count);
  return std::exchange(letters_, {});
}

}  // namespace isoline::library
