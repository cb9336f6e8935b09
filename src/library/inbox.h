#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/request.h"

namespace isoline::library {

// Collects the updates of any number of requests. Any thread may call it.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  struct Letter {
    size_t tag;  // The request's.
    size_t choice;
    engine::Update update;
  };

  Inbox();
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  void put(Letter letter);
  // Does not wait.
  std::vector<Letter> take();
  // Is readable while there are letters, so that one can wait for them beside signals and sockets.
  int descriptor() const { return event_; }

 private:
  int event_;
  std::mutex mutex_;
  std::vector<Letter> letters_;
};

}  // namespace isoline::library
