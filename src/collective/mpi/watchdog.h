#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "collective/group.h"
#include "collective/mpi/mpi.h"

namespace isoline::collective {

// Tells every other rank that this one lives, or why the group has failed, and listens for the
// same. Time is counted in ticks, so a rank that was itself suspended does not blame the others.
class Watchdog {
 public:
  static constexpr int kTag = 0;

  Watchdog(Group& group, std::chrono::seconds timeout)
      : group_(group),
        timeout_(timeout),
        silences_(group.all().count),
        heard_(group.all().count, false),
        backstop_(std::bind_front(&Watchdog::see_to_the_end, this)),
        messenger_(std::bind_front(&Watchdog::keep_in_touch, this)) {}

  static void hurry() { hurried_ticks_left = kHurriedTicks; }  // Safe in a signal handler.

 private:
  using Duration = std::chrono::milliseconds;

  static constexpr Duration kTick{50};
  static constexpr std::chrono::seconds kTimeToExit{10};
  static constexpr size_t kMaxNoticeBytes = 2000;  // Every transport sends that much at once.

  static constexpr int kHurriedTicks = 40;
  static inline std::atomic<int> hurried_ticks_left = 0;

  // A beat is an empty message.
  void keep_in_touch(const std::stop_token& stop) {
    hurried_ticks_left = 0;  // The others may still be starting.
    while (!group_.failure()) {
      if (stop.stop_requested()) return;
      tell_all({});
      std::this_thread::sleep_for(kTick);
      listen();
      count_silences();
    }
    // The message must stay in place for as long as MPI might send it.
    static const std::string kNotice = group_.failure()->substr(0, kMaxNoticeBytes);
    tell_all(kNotice);
    for (listen(); !stop.stop_requested(); listen()) std::this_thread::sleep_for(kTick);
  }

  // This thread never calls MPI, which can block for good when a peer goes.
  void see_to_the_end(const std::stop_token& stop) {
    while (!group_.failure()) {
      if (stop.stop_requested()) return;
      std::this_thread::sleep_for(kTick);
      if (++ticks_since_listening_ * kTick <= timeout_) continue;
      group_.abort(fmt::format("rank {} has been stuck in MPI for {} s", group_.own().first,
                               timeout_.count()));
    }
    log::error("the ranks are stopping: {}", *group_.failure());
    for (Duration waited{}; waited < kTimeToExit; waited += kTick) {
      if (stop.stop_requested()) return;
      std::this_thread::sleep_for(kTick);
    }
    std::_Exit(EXIT_FAILURE);
  }

  void count_silences() {
    const bool hurries = hurried_ticks_left > 0;
    if (hurries) --hurried_ticks_left;
    const Duration limit = hurries ? hurried_timeout_ : timeout_;
    for (size_t rank = 0; rank < silences_.size(); ++rank) {
      silences_[rank] += kTick;
      if (group_.own().contains(rank) || silences_[rank] <= limit) continue;
      group_.abort(fmt::format("rank {} has died or stalled: it has been silent for {:g} s", rank,
                               std::chrono::duration<double>(limit).count()));
    }
  }

  void tell_all(std::string_view text) const {
    for (size_t rank = 0; rank < silences_.size(); ++rank) {
      if (group_.own().contains(rank)) continue;
      mpi_.send(std::as_bytes(std::span(text)), rank, kTag, nullptr);
    }
  }

  // A probe looks before it lets messages in, so it takes two in vain to know that none is there.
  void listen() {
    for (int misses = 0; misses < 2;) {
      std::optional<Mpi::Message> message;
      mpi_.probe(Mpi::kAnyRank, kTag, message);
      misses = message ? 0 : misses + 1;
      if (!message) continue;
      hear_from(message->source);
      std::string notice(message->bytes, ' ');
      mpi_.receive(*message, notice.data(), nullptr);
      if (!notice.empty()) group_.abort(notice);
    }
    ticks_since_listening_ = 0;
  }

  void hear_from(size_t rank) {
    silences_[rank] = {};
    if (heard_[rank]) return;
    heard_[rank] = true;
    if (std::ranges::count(heard_, false) == 1) mpi_.give_no_more_advice();
  }

  const Mpi& mpi_ = Mpi::load();
  Group& group_;
  std::chrono::seconds timeout_;
  // Open MPI 4 leaves the ranks two seconds. Open MPI 5, which sets this, leaves them half of one.
  Duration hurried_timeout_{environment({"OMPI_VERSION"}) ? 250 : 600};
  std::vector<Duration> silences_;  // By rank, as is the next vector.
  std::vector<bool> heard_;
  std::atomic<int> ticks_since_listening_ = 0;
  std::jthread backstop_;  // Outlasts the messenger.
  std::jthread messenger_;
};

}  // namespace isoline::collective
