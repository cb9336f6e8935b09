#include "emulator/scheduler.h"

#include <bit>
#include <cstring>
#include <utility>

#include "base/flush_denormals.h"
#include "emulator/hopper.h"

namespace isoline::emulator {

using boost::context::fiber;

void Scheduler::Copy::deliver(uint32_t writer) const {
  std::byte* to = scheduler.shared.end_copy(writer, offset, 16);
  if (bytes == 16) {
    std::memcpy(to, from, 16);
  } else {
    std::fill(std::copy_n(from, bytes, to), to + 16, std::byte{});
  }
}

std::optional<std::string> Scheduler::run(const Launch& launch) {
  launch_ = &launch;
  races.begin_launch(launch.unordered);
  const size_t blocks = size_t{launch.grid_x} * launch.grid_y;
  for (size_t i = 0; i < blocks && !fault_; ++i) {
    begin_block(launch.is_reversed ? blocks - 1 - i : i);
    switch_to(launch.is_reversed ? launch.threads - kWarpSize : 0);
  }
  if (fault_) {
    for (Thread& thread : threads_) thread = {};
  }
  return std::exchange(fault_, std::nullopt);
}

void Scheduler::begin_block(size_t block) {
  running = {kHost,
             launch_->threads,
             static_cast<uint32_t>(block % launch_->grid_x),
             static_cast<uint32_t>(block / launch_->grid_x),
             launch_->grid_x,
             launch_->grid_y};
  ordering.begin_block(launch_->threads / kWarpSize);
  shared.begin_block(launch_->shared_bytes);
  races.begin_block();
  begin_hopper_block();
  for (uint32_t warp = 0; warp < ordering.warps(); ++warp) resumes_at_[warp] = warp * kWarpSize;
  for (Barrier& barrier : barriers_) {
    if (barrier.arrived != 0 || barrier.passes != 0) barrier = {};
  }
  lanes_stopped_ = turns_in_vain_ = 0;
}

bool Scheduler::converge_at(int reason) {
  const uint32_t self = running.thread;
  if (lanes_stopped_++ == 0) reason_ = reason;
  if (reason != reason_) fault("lanes of one warp that do not all reach an instruction");
  if (lanes_stopped_ < kWarpSize) {
    switch_to(self - self % kWarpSize + (self + 1) % kWarpSize);
    return false;
  }
  lanes_stopped_ = turns_in_vain_ = 0;
  if (launch_->traffic != nullptr) meter_.settle(*launch_->traffic);
  return true;
}

void Scheduler::wait_until(const std::function<bool()>& is_over, const char* deadlock) {
  while (!is_over()) {
    if (++turns_in_vain_ > ordering.warps()) fault(deadlock);
    resumes_at_[warp()] = running.thread;
    yield();
  }
}

// To the next warp that has not ended, or else to the host.
void Scheduler::yield() {
  const uint32_t warps = ordering.warps();
  uint32_t next = kHost;
  for (uint32_t i = 1; i <= warps && next == kHost; ++i) {
    next = resumes_at_[(warp() + (launch_->is_reversed ? warps - i : i)) % warps];
  }
  if (next == kHost) end_hopper_block();
  if (next != running.thread) switch_to(next);
}

void Scheduler::reach_barrier(size_t id, uint32_t warps) {
  if (id >= barriers_.size()) fault("a barrier that a block does not have");
  Barrier& barrier = barriers_[id];
  if ((barrier.arrived >> warp() & 1U) != 0) fault("a warp that reaches a barrier twice at once");
  ordering.release(warp(), barrier.gathered);
  barrier.arrived |= 1U << warp();
  if (std::cmp_less(std::popcount(barrier.arrived), warps)) return;
  if (warps == ordering.warps()) ordering.publish(Ordering::kAtomics, barrier.gathered);
  barrier = {0, barrier.passes + 1, {}, barrier.gathered};
}

void Scheduler::pass_barrier(size_t id, uint32_t warps) {
  const Barrier& barrier = barriers_[id % barriers_.size()];
  const uint32_t passes = barrier.passes;
  reach_barrier(id, warps);
  wait_until([&] { return barrier.passes != passes; }, "threads that do not all reach a barrier");
  ordering.acquire(warp(), barrier.passed);
}

void Scheduler::fault(const char* what) {
  fault_ = std::string(launch_->kernel->name) + ", block (" + std::to_string(running.block_x) +
           ", " + std::to_string(running.block_y) + "), thread " + std::to_string(running.thread) +
           ": " + what;
  switch_to(kHost);
}

std::byte* Scheduler::global(const void* pointer, uint32_t bytes, uint32_t alignment, bool writes,
                             const void* site) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  std::byte* found = find_bytes(address, bytes, launch_->gpu);
  if (found == nullptr) fault("an access outside any allocation");
  if ((address & (alignment - 1)) != 0) fault("a misaligned address");
  bool& is_mutable = is_written(address);
  if (thread().is_early && (is_mutable || writes)) {
    fault(is_mutable ? "a use of what kernels write, before waiting for the earlier ones"
                     : "a store before waiting for the earlier kernels");
  }
  is_mutable |= writes;
  if (is_mutable && races.is_race(address, bytes, writes)) fault("a race between blocks");
  measure(false, site, address, bytes);
  return found;
}

std::byte* Scheduler::touch(SharedMemory::Access access, uint32_t offset, uint32_t bytes,
                            uint32_t alignment, const void* site) {
  if ((offset & (alignment - 1)) != 0) fault("a misaligned offset in shared memory");
  if (const char* wrong = shared.touch(access, running.thread, offset, bytes)) fault(wrong);
  measure(true, site, offset, bytes);
  return shared.at(offset);
}

void Scheduler::measure(bool is_shared, const void* site, uint64_t address, uint32_t bytes) {
  if (launch_->traffic == nullptr || site == nullptr) return;
  meter_.record(is_shared, site, running.thread % kWarpSize, address, bytes);
}

void Scheduler::switch_to(uint32_t target) {
  constexpr size_t kStackBytes = (size_t{64} << 10U) + 320;  // The tops must not share cache sets.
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
fiber Scheduler::serve(fiber&& from) {
  threads_[previous_].continuation = std::move(from);
  const FlushDenormals as_ftz;
  while (true) {
    thread().is_early = launch_->starts_early;
    launch_->kernel->body(launch_->args);
    if (thread().is_early) fault("an end before waiting for the earlier kernels");
    if (!thread().copies.empty()) fault("an asynchronous copy that is never waited for");
    if (!converge(Stop::kEnd)) continue;
    resumes_at_[warp()] = kHost;
    yield();
  }
}

}  // namespace isoline::emulator
