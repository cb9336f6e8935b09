#pragma once

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>

#include "collective/group.h"
#include "collective/mpi/mpi.h"

namespace isoline::collective {

// MPI's own waits spin without end, so this polls: it can then give up, and an idle rank can sleep.
class MpiLink final : public Link {
 public:
  // A transfer that was given up may still touch these, so they last as long as MPI runs.
  struct Buffers {
    std::vector<std::byte> outgoing;
    std::vector<std::vector<std::byte>> incoming;  // By rank.
  };

  MpiLink(Group& group, int tag, std::chrono::seconds patience, Buffers& buffers)
      : group_(group), tag_(tag), patience_(patience), buffers_(buffers) {
    buffers_.incoming.resize(group.all().count);
  }

  size_t rank() const override { return group_.own().first; }

  std::span<std::byte> outbox(size_t bytes) override {
    group_.throw_if_failed();
    if (bytes > INT_MAX) give_up(fmt::format("rank {} has over 2 GiB to send at once", rank()));
    outgoing_ = room_in(buffers_.outgoing, bytes);
    return outgoing_;
  }

  // An exchange also waits for its sends, since they move only during MPI calls.
  std::span<const Bytes> exchange(Range from, Range to, Wait wait) override {
    group_.throw_if_failed();
    inbox_.assign(to.contains(rank()) ? from.count : 0, outgoing_);
    for (size_t i = 0; i < inbox_.size(); ++i) {
      if (from.first + i != rank()) pending_.push_back({from.first + i, &inbox_[i]});
    }
    for (size_t peer = to.first; peer < to.end() && from.contains(rank()); ++peer) {
      if (peer == rank()) continue;
      check(peer, mpi_.send(outgoing_, peer, tag_, &pending_.emplace_back(Transfer{peer}).request));
    }
    await_transfers(wait);
    return inbox_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kSpinTime{2};
  static constexpr std::chrono::milliseconds kLongestNap{10};

  struct Transfer {
    size_t peer;
    Bytes* awaited = nullptr;  // Until the message has announced itself.
    Mpi::Request request = nullptr;
  };

  static std::span<std::byte> room_in(std::vector<std::byte>& buffer, size_t bytes) {
    if (buffer.size() < bytes) buffer.resize(bytes);
    return {buffer.data(), bytes};
  }

  // Naps grow with the wait, so they add at most a sixteenth to it.
  void await_transfers(Wait wait) {
    for (since_ = Clock::now();;) {
      for (size_t i = pending_.size(); i-- > 0;) {
        if (advance(pending_[i])) pending_.erase(pending_.begin() + static_cast<ptrdiff_t>(i));
      }
      if (pending_.empty()) return;
      group_.throw_if_failed();
      const Clock::duration waited = Clock::now() - since_;
      if (wait == Wait::kBounded && waited > patience_) {
        give_up(fmt::format("rank {} has kept rank {} waiting for {} s", pending_[0].peer, rank(),
                            patience_.count()));
      }
      if (waited < kSpinTime) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestNap));
      }
    }
  }

  // Returns whether it is complete.
  bool advance(Transfer& transfer) {
    const size_t peer = transfer.peer;
    if (transfer.awaited != nullptr) {
      std::optional<Mpi::Message> message;
      check(peer, mpi_.probe(static_cast<int>(peer), tag_, message));
      if (!message) return false;
      const std::span<std::byte> room = room_in(buffers_.incoming[peer], message->bytes);
      check(peer, mpi_.receive(*message, room.data(), &transfer.request));
      *std::exchange(transfer.awaited, nullptr) = room;
      since_ = Clock::now();
    }
    bool is_complete = false;
    check(peer, mpi_.test(transfer.request, is_complete));
    return is_complete;
  }

  void check(size_t peer, int code) {
    if (code == 0) return;
    give_up(
        fmt::format("rank {} cannot be reached from rank {}: MPI error {}", peer, rank(), code));
  }

  void give_up(const std::string& reason) {
    group_.abort(reason);
    group_.throw_if_failed();
  }

  const Mpi& mpi_ = Mpi::load();
  Group& group_;
  int tag_;
  std::chrono::seconds patience_;
  Buffers& buffers_;
  std::span<std::byte> outgoing_;
  std::vector<Bytes> inbox_;
  std::vector<Transfer> pending_;
  Clock::time_point since_;  // The last news.
};

}  // namespace isoline::collective
