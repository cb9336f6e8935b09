#pragma once

#include <boost/context/fiber.hpp>
#include <deque>
#include <functional>

#include "emulator/block.h"
#include "emulator/block_races.h"
#include "emulator/shared_memory.h"

namespace isoline::emulator {

// The instructions that a whole warp must reach together, after the WarpOps.
enum class Stop : uint8_t {
  kBarrier = 100,
  kWarpBarrier,
  kPartialBarrier,
  kGiveTurn,
  kWaitForTurn,
  kLastBlock,
  kPairBarrier,
  kProxyFence,
  kArrive,
  kArriveAfterCopies,
  kWaitForPhase,
  kBeginWgmmas,
  kWgmma,
  kCommitWgmmas,
  kWaitForWgmmas,
  kEnd
};

// A thread that stops hands over to the next lane. The last lane acts for the warp and goes on, or
// if it has to wait, hands over to the next warp.
class Scheduler {
 public:
  struct Copy {
    uint32_t offset;
    uint32_t bytes;
    const std::byte* from;
    uint32_t group;

    void deliver(uint32_t writer) const;
  };

  struct Thread {
    boost::context::fiber continuation;
    std::deque<Copy> copies;
    uint32_t groups = 0;    // Committed so far.
    bool is_early = false;  // The kernel before may still be running.
  };

  std::optional<std::string> run(const Launch& launch);

  const Launch& launch() const { return *launch_; }
  Thread& thread() { return threads_[running.thread]; }
  static uint32_t warp() { return running.thread / kWarpSize; }

  // Returns once all lanes have come, and true in the one that is to act for them.
  template <typename Reason>
  bool converge(Reason reason) {
    return converge_at(static_cast<int>(reason));
  }
  // For that lane. If no warp can go on, `deadlock` is the fault.
  void wait_until(const std::function<bool()>& is_over, const char* deadlock);
  void reach_barrier(size_t id, uint32_t warps);  // Without waiting there.
  void pass_barrier(size_t id, uint32_t warps);

  // Does not return.
  void fault(const char* what);

  // `site` is the instruction, for counting traffic; or null.
  std::byte* global(const void* pointer, uint32_t bytes, uint32_t alignment, bool writes,
                    const void* site);
  std::byte* touch(SharedMemory::Access access, uint32_t offset, uint32_t bytes, uint32_t alignment,
                   const void* site);

  Ordering ordering;
  SharedMemory shared{ordering};
  BlockRaces races;

 private:
  static constexpr uint32_t kHost = kMostWarps * kWarpSize;

  struct Barrier {
    uint32_t arrived = 0;  // A bit for each warp.
    uint32_t passes = 0;
    Ordering::Clock gathered{};
    Ordering::Clock passed{};
  };

  void begin_block(size_t block);
  bool converge_at(int reason);
  void yield();
  void measure(bool is_shared, const void* site, uint64_t address, uint32_t bytes);
  void switch_to(uint32_t target);
  boost::context::fiber serve(boost::context::fiber&& from);

  const Launch* launch_ = nullptr;
  std::array<Thread, kHost + 1> threads_;
  std::array<uint32_t, kMostWarps> resumes_at_{};  // A thread, or kHost once the warp has ended.
  std::array<Barrier, 16> barriers_;
  uint32_t previous_ = kHost;
  uint32_t lanes_stopped_ = 0;
  uint32_t turns_in_vain_ = 0;
  int reason_ = 0;
  TrafficMeter meter_;
  std::optional<std::string> fault_;
};

inline Scheduler& scheduler = *new Scheduler;  // Never destroyed: a launch may be running at exit.

}  // namespace isoline::emulator
