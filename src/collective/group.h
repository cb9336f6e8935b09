#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collective/link.h"

namespace isoline::collective {

inline constexpr size_t kMaxRanks = 256;
inline constexpr Range kLeader{0, 1};

// Ranks that work together, and fail together. It must outlive its links.
class Group {
 public:
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() = default;

  Range all() const { return all_; }
  Range own() const { return own_; }  // The ranks in this process.

  // A new channel, with an end for each of those. All processes ask for theirs in the same order.
  virtual std::vector<std::unique_ptr<Link>> connect() = 0;

  // Ends all exchanges for good. The first reason stands. Any thread may call these.
  void abort(const std::string& reason);
  std::optional<std::string> failure() const;
  void throw_if_failed() const;

 protected:
  Group(Range all, Range own) : all_(all), own_(own) {}

  virtual void on_abort() {}

 private:
  Range all_;
  Range own_;
  std::mutex mutex_;
  std::string reason_;  // The reason is fixed once the flag is set.
  std::atomic<bool> failed_ = false;
};

// Ranks that are threads of this process. They read each other's messages in place.
std::unique_ptr<Group> make_local_group(size_t ranks);

}  // namespace isoline::collective
