#include <array>
#include <condition_variable>
#include <deque>

#include "base/spin.h"
#include "collective/group.h"

namespace isoline::collective {
namespace {

constexpr size_t kCacheLine = 64;
// With two, a rank that is ahead fills its next message while the others still read its last.
constexpr size_t kOutboxes = 2;

// A rank spins for a while, and then sleeps until another rings.
class Doorbell {
 public:
  template <typename Condition>
  void await(const Condition& holds, const Group& group) {
    if (holds() || spin_before_sleeping(holds)) return;
    std::unique_lock lock(mutex_);
    asleep_ = true;
    rung_.wait(lock, [&] { return holds() || group.failure(); });
    asleep_ = false;
    group.throw_if_failed();
  }

  void ring() {
    if (!asleep_) return;
    const std::lock_guard lock(mutex_);
    rung_.notify_one();
  }

 private:
  alignas(kCacheLine) std::atomic<bool> asleep_ = false;
  std::mutex mutex_;
  std::condition_variable rung_;
};

struct alignas(kCacheLine) Outbox {
  std::vector<std::byte> memory;
  size_t size = 0;
  std::atomic<size_t> readers = 0;  // Who have yet to finish with it.
};

// The messages from one rank to another. No more are ever unread than the sender has outboxes.
struct alignas(kCacheLine) Lane {
  std::atomic<size_t> sent = 0;
  std::array<Outbox*, kOutboxes> slots{};
};

struct Station {
  explicit Station(size_t ranks) : lanes(ranks) {}

  Doorbell bell;
  std::array<Outbox, kOutboxes> outboxes;
  std::vector<Lane> lanes;  // By sender.
};

using Channel = std::deque<Station>;  // By rank.

class LocalLink final : public Link {
 public:
  LocalLink(const Group& group, Channel& channel, size_t rank)
      : group_(group),
        channel_(channel),
        own_(channel[rank]),
        rank_(rank),
        taken_(channel.size()) {}

  size_t rank() const override { return rank_; }

  std::span<std::byte> outbox(size_t bytes) override {
    release();
    Outbox& box = own_.outboxes[++messages_ % kOutboxes];
    own_.bell.await([&] { return box.readers == 0; }, group_);
    if (box.memory.size() < bytes) box.memory.resize(bytes);
    box.size = bytes;
    return {box.memory.data(), bytes};
  }

  std::span<const Bytes> exchange(Range from, Range to, Wait /*wait*/) override {
    release();
    if (from.contains(rank_)) send(to);
    inbox_.clear();
    for (size_t sender = from.first; sender < from.end() && to.contains(rank_); ++sender) {
      const Outbox& box = sender == rank_ ? own_.outboxes[messages_ % kOutboxes] : receive(sender);
      inbox_.emplace_back(box.memory.data(), box.size);
    }
    return inbox_;
  }

 private:
  void send(Range to) {
    Outbox& box = own_.outboxes[messages_ % kOutboxes];
    box.readers = to.count - (to.contains(rank_) ? 1 : 0);
    for (size_t receiver = to.first; receiver < to.end(); ++receiver) {
      if (receiver == rank_) continue;
      Lane& lane = channel_[receiver].lanes[rank_];
      lane.slots[lane.sent % kOutboxes] = &box;
      ++lane.sent;
      channel_[receiver].bell.ring();
    }
  }

  const Outbox& receive(size_t sender) {
    const Lane& lane = own_.lanes[sender];
    own_.bell.await([&] { return lane.sent > taken_[sender]; }, group_);
    return *held_.emplace_back(sender, lane.slots[taken_[sender]++ % kOutboxes]).second;
  }

  void release() {
    group_.throw_if_failed();
    for (const auto& [sender, box] : held_) {
      if (--box->readers == 0) channel_[sender].bell.ring();
    }
    held_.clear();
  }

  const Group& group_;
  Channel& channel_;
  Station& own_;
  size_t rank_;
  size_t messages_ = 0;
  std::vector<size_t> taken_;  // By sender.
  std::vector<std::pair<size_t, Outbox*>> held_;
  std::vector<Bytes> inbox_;
};

class LocalGroup final : public Group {
 public:
  explicit LocalGroup(size_t ranks) : Group({0, ranks}, {0, ranks}) {}

  std::vector<std::unique_ptr<Link>> connect() override {
    const std::lock_guard lock(mutex_);
    Channel& channel = channels_.emplace_back();
    for (size_t rank = 0; rank < all().count; ++rank) channel.emplace_back(all().count);
    std::vector<std::unique_ptr<Link>> links;
    for (size_t rank = 0; rank < all().count; ++rank) {
      links.push_back(std::make_unique<LocalLink>(*this, channel, rank));
    }
    return links;
  }

 private:
  void on_abort() override {
    const std::lock_guard lock(mutex_);
    for (Channel& channel : channels_) {
      for (Station& station : channel) station.bell.ring();
    }
  }

  std::mutex mutex_;
  std::deque<Channel> channels_;
};

}  // namespace

std::unique_ptr<Group> make_local_group(size_t ranks) {
  return std::make_unique<LocalGroup>(ranks);
}

}  // namespace isoline::collective
