#include "emulator/block.h"

#include "emulator/scheduler.h"

namespace isoline::emulator {
namespace {

using Access = SharedMemory::Access;

std::array<LaneInput, kWarpSize> inputs;
std::array<Words4, kWarpSize> outputs;

}  // namespace

std::optional<std::string> run(const Launch& launch) { return scheduler.run(launch); }

void wait_for_earlier_kernels() { scheduler.thread().is_early = false; }

void barrier() {
  if (scheduler.converge(Stop::kBarrier)) scheduler.pass_barrier(0, scheduler.ordering.warps());
}

void warp_barrier() {
  Ordering::Clock unused{};
  if (scheduler.converge(Stop::kWarpBarrier)) scheduler.ordering.release(Scheduler::warp(), unused);
}

void barrier_among(uint32_t threads) {
  if (scheduler.converge(Stop::kPartialBarrier)) scheduler.pass_barrier(1, threads / kWarpSize);
}

void give_turn(uint32_t turn, uint32_t threads) {
  if (scheduler.converge(Stop::kGiveTurn)) scheduler.reach_barrier(2 + turn, threads / kWarpSize);
}

void wait_for_turn(uint32_t turn, uint32_t threads) {
  if (scheduler.converge(Stop::kWaitForTurn)) scheduler.pass_barrier(2 + turn, threads / kWarpSize);
}

bool is_last_block(uint32_t* counter, uint32_t blocks) {
  static bool is_last = false;
  scheduler.converge(Stop::kLastBlock);
  barrier();
  if (running.thread == 0) {
    auto* count = reinterpret_cast<uint32_t*>(
        find_bytes(reinterpret_cast<uint64_t>(counter), sizeof *counter, scheduler.launch().gpu));
    if (count == nullptr || *count >= blocks) scheduler.fault("a counter that was never cleared");
    is_last = ++*count == blocks;
    *count %= blocks;
    scheduler.races.arrive(counter, is_last);
  }
  barrier();
  return is_last;
}

Words4 warp_op(WarpOp op, const LaneInput& input) {
  const uint32_t lane = running.thread % kWarpSize;
  inputs[lane] = input;
  if (scheduler.converge(op)) perform(op, scheduler.launch().cores, inputs, outputs);
  return outputs[lane];
}

std::byte* write_global(const void* address, uint32_t bytes, uint32_t alignment) {
  return scheduler.global(address, bytes, alignment, /*writes=*/true, __builtin_return_address(0));
}

const std::byte* read_global(const void* address, uint32_t bytes, uint32_t alignment) {
  return scheduler.global(address, bytes, alignment, /*writes=*/false, __builtin_return_address(0));
}

void prefetch(const void* address) {
  if (find_bytes(reinterpret_cast<uint64_t>(address), 1, scheduler.launch().gpu) != nullptr) return;
  scheduler.fault("a prefetch outside any allocation");
}

void prefetch_bulk(const void* address, uint32_t bytes) {
  const auto first = reinterpret_cast<uint64_t>(address);
  if ((first | bytes) % 16 != 0) scheduler.fault("a misaligned address");
  if (find_bytes(first, bytes, scheduler.launch().gpu) != nullptr) return;
  scheduler.fault("a prefetch outside any allocation");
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
  const std::byte* source =
      bytes > 0 ? scheduler.global(from, bytes, 16, /*writes=*/false, site) : nullptr;
  Scheduler::Thread& thread = scheduler.thread();
  thread.copies.push_back({offset, bytes, source, thread.groups});
}

void copy_async_settled(uint32_t offset, const void* from, uint32_t bytes) {
  const bool is_early = std::exchange(scheduler.thread().is_early, false);
  copy_async(offset, from, bytes);
  scheduler.thread().is_early = is_early;
  if (is_early && scheduler.races.is_from_last_launch(reinterpret_cast<uint64_t>(from))) {
    scheduler.fault("a use of what the kernel before writes, before waiting for it");
  }
}

void commit_copies() { ++scheduler.thread().groups; }

void wait_for_copies(uint32_t pending_groups) {
  Scheduler::Thread& thread = scheduler.thread();
  for (; !thread.copies.empty(); thread.copies.pop_front()) {
    const Scheduler::Copy& copy = thread.copies.front();
    if (thread.groups - copy.group <= pending_groups) return;
    copy.deliver(running.thread);
  }
}

}  // namespace isoline::emulator
