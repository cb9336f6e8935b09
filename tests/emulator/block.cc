#include "emulator/block.h"

#include <boost/context/fiber.hpp>
#include <cstring>
#include <deque>

#include "base/flush_denormals.h"
#include "emulator/memory.h"
#include "emulator/shared_memory.h"

namespace isoline::emulator {
namespace {

using boost::context::fiber;
using Access = SharedMemory::Access;

constexpr uint32_t kMostThreads = 1024;
constexpr uint32_t kHost = kMostThreads;
constexpr size_t kStackBytes = (size_t{64} << 10U) + 320;  // The tops must not share cache sets.

// Where a thread has stopped: at one of the WarpOps, or else one of these.
constexpr int kAtBarrier = 100;
constexpr int kAtEnd = 101;

struct Copy {
  uint32_t offset;
  uint32_t bytes;
  const std::byte* from;
  uint32_t group;
};

struct Thread {
  fiber continuation;
  std::deque<Copy> copies;
  uint32_t groups = 0;    // Committed so far.
  bool is_early = false;  // The kernel before may still be running.
};

// A thread that stops hands over to the next lane. The last lane of a warp performs the warp's op
// and goes on, or at a barrier hands over to the next warp.
class Scheduler {
 public:
  std::optional<std::string> run(const Launch& launch) {
    launch_ = &launch;
    const size_t blocks = size_t{launch.grid_x} * launch.grid_y;
    for (size_t i = 0; i < blocks && !fault_; ++i) {
      const size_t block = launch.is_reversed ? blocks - 1 - i : i;
      running = {kHost, launch.threads, static_cast<uint32_t>(block % launch.grid_x),
                 static_cast<uint32_t>(block / launch.grid_x), launch.grid_y};
      shared.begin_block(launch.shared_bytes);
      lanes_stopped_ = warps_stopped_ = 0;
      switch_to(launch.is_reversed ? launch.threads - kWarpSize : 0);
    }
    if (fault_) {
      for (Thread& thread : threads_) thread = {};
      shared.forget_copies();
    }
    return std::exchange(fault_, std::nullopt);
  }

  Thread& thread() { return threads_[running.thread]; }

  void stop(int reason) {
    const uint32_t self = running.thread;
    if (lanes_stopped_++ == 0) warp_reason_ = reason;
    if (reason != warp_reason_) fault("lanes of one warp that do not all reach an instruction");
    if (lanes_stopped_ < kWarpSize)
      return switch_to(self - self % kWarpSize + (self + 1) % kWarpSize);
    lanes_stopped_ = 0;
    if (launch_->traffic != nullptr) meter_.settle(*launch_->traffic);
    if (reason < kAtBarrier) return perform(static_cast<WarpOp>(reason), launch_->cores, in, out);

    if (warps_stopped_++ == 0) block_reason_ = reason;
    if (reason != block_reason_) fault("threads that do not all reach a barrier");
    const uint32_t step = launch_->is_reversed ? running.threads - kWarpSize : kWarpSize;
    if (warps_stopped_ < running.threads / kWarpSize)
      return switch_to((self + step) % running.threads);
    warps_stopped_ = 0;
    reason == kAtEnd ? switch_to(kHost) : shared.pass_barrier();
  }

  // Does not return.
  void fault(const char* what) {
    fault_ = std::string(launch_->kernel->name) + ", block (" + std::to_string(running.block_x) +
             ", " + std::to_string(running.block_y) + "), thread " +
             std::to_string(running.thread) + ": " + what;
    switch_to(kHost);
  }

  std::byte* global(const void* pointer, uint32_t bytes, uint32_t alignment, const void* site) {
    const auto address = reinterpret_cast<uint64_t>(pointer);
    std::byte* found = find_bytes(address, bytes, launch_->gpu);
    if (found == nullptr) fault("an access outside any allocation");
    if (thread().is_early && is_written(address)) {
      fault("a use of what kernels write, before waiting for the earlier ones");
    }
    if ((address & (alignment - 1)) != 0) fault("a misaligned address");
    measure(false, site, address, bytes);
    return found;
  }

  std::byte* touch(Access access, uint32_t offset, uint32_t bytes, uint32_t alignment,
                   const void* site) {
    if ((offset & (alignment - 1)) != 0) fault("a misaligned offset in shared memory");
    const auto self = static_cast<uint16_t>(running.thread);
    if (const char* wrong = shared.touch(access, self, offset, bytes)) fault(wrong);
    if (site != nullptr) measure(true, site, offset, bytes);
    return shared.at(offset);
  }

  SharedMemory shared;
  std::array<LaneInput, kWarpSize> in{};
  std::array<Words4, kWarpSize> out{};

 private:
  void measure(bool is_shared, const void* site, uint64_t address, uint32_t bytes) {
    if (launch_->traffic == nullptr) return;
    meter_.record(is_shared, site, running.thread % kWarpSize, address, bytes);
  }

  void switch_to(uint32_t target) {
    fiber& next = threads_[target].continuation;
    if (!next) {
      next = fiber(std::allocator_arg, boost::context::fixedsize_stack(kStackBytes),
                   [this](fiber&& from) { return serve(std::move(from)); });
    }
    previous_ = std::exchange(running.thread, target);
    fiber from = std::move(next).resume();
    threads_[previous_].continuation = std::move(from);
  }

  // A fiber serves its thread's number in every block of every launch.
  fiber serve(fiber&& from) {
    threads_[previous_].continuation = std::move(from);
    const FlushDenormals as_ftz;
    while (true) {
      thread().is_early = launch_->starts_early;
      launch_->kernel->body(launch_->args);
      if (thread().is_early) fault("an end before waiting for the earlier kernels");
      if (!thread().copies.empty()) fault("an asynchronous copy that is never waited for");
      stop(kAtEnd);
    }
  }

  const Launch* launch_ = nullptr;
  std::array<Thread, kMostThreads + 1> threads_;
  uint32_t previous_ = kHost;
  uint32_t lanes_stopped_ = 0;
  uint32_t warps_stopped_ = 0;
  int warp_reason_ = 0;
  int block_reason_ = 0;
  TrafficMeter meter_;
  std::optional<std::string> fault_;
};

Scheduler& scheduler = *new Scheduler;  // Never destroyed: a launch may be running at exit.

}  // namespace

std::optional<std::string> run(const Launch& launch) { return scheduler.run(launch); }

void wait_for_earlier_kernels() { scheduler.thread().is_early = false; }

void barrier() { scheduler.stop(kAtBarrier); }

Words4 warp_op(WarpOp op, const LaneInput& input) {
  const uint32_t lane = running.thread % kWarpSize;
  scheduler.in[lane] = input;
  scheduler.stop(static_cast<int>(op));
  return scheduler.out[lane];
}

std::byte* write_global(const void* address, uint32_t bytes, uint32_t alignment) {
  std::byte* found = scheduler.global(address, bytes, alignment, __builtin_return_address(0));
  if (scheduler.thread().is_early)
    scheduler.fault("a store before waiting for the earlier kernels");
  is_written(reinterpret_cast<uint64_t>(address)) = true;
  return found;
}

const std::byte* read_global(const void* address, uint32_t bytes, uint32_t alignment) {
  return scheduler.global(address, bytes, alignment, __builtin_return_address(0));
}

const std::byte* read_shared(uint32_t offset, uint32_t bytes, uint32_t alignment) {
  return scheduler.touch(Access::kRead, offset, bytes, alignment, __builtin_return_address(0));
}

std::byte* write_shared(uint32_t offset, uint32_t bytes, uint32_t alignment) {
  return scheduler.touch(Access::kWrite, offset, bytes, alignment, __builtin_return_address(0));
}

std::byte* update_shared(uint32_t offset, uint32_t bytes) {
  return scheduler.touch(Access::kAtomic, offset, bytes, bytes, nullptr);
}

void copy_async(uint32_t offset, const void* from, uint32_t bytes) {
  const void* site = __builtin_return_address(0);
  if (bytes > 16) scheduler.fault("an asynchronous copy of more than 16 bytes");
  scheduler.touch(Access::kStartCopy, offset, 16, 16, site);
  const std::byte* source = bytes > 0 ? scheduler.global(from, bytes, 16, site) : nullptr;
  Thread& thread = scheduler.thread();
  thread.copies.push_back({offset, bytes, source, thread.groups});
}

void commit_copies() { ++scheduler.thread().groups; }

void wait_for_copies(uint32_t pending_groups) {
  Thread& thread = scheduler.thread();
  for (; !thread.copies.empty(); thread.copies.pop_front()) {
    const Copy& copy = thread.copies.front();
    if (thread.groups - copy.group <= pending_groups) return;
    std::byte* to = scheduler.touch(Access::kEndCopy, copy.offset, 16, 16, nullptr);
    if (copy.bytes == 16) {
      std::memcpy(to, copy.from, 16);
    } else {
      std::fill(std::copy_n(copy.from, copy.bytes, to), to + 16, std::byte{});
    }
  }
}

}  // namespace isoline::emulator
