#include "base/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/flush_denormals.h"
#include "base/spin.h"

namespace isoline {
namespace {

constexpr uint64_t kOpen = uint64_t{1} << 23U;
constexpr uint64_t kVisitorMask = kOpen - 1;
constexpr uint64_t kEpochStep = kOpen << 1U;

uint64_t epoch_of(uint64_t gate) { return gate / kEpochStep; }

}  // namespace

ThreadPool::ThreadPool(size_t threads) : shares_(std::max<size_t>(threads, 1)) {
  try {
    for (size_t thread = 1; thread < size(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(size_t count, Loop loop) {
  const FlushDenormals flush;
  if (count <= 1 || size() == 1) {
    for (size_t index = 0; index < count; ++index) loop.call(loop.body, index, 0);
    return;
  }

  loop_ = loop;
  for (size_t thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = count * (thread + 1) / size();
  }
  gate_ += kEpochStep + kOpen;
  if (sleepers_ != 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  take_part(0);
  gate_ -= kOpen;
  while (!spin_briefly([&] { return (gate_ & kVisitorMask) == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_part(size_t thread) {
  try {
    for (size_t offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(thread + offset) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const size_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) loop_.call(loop_.body, index, thread);
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(size_t thread) {
  const FlushDenormals flush;
  for (uint64_t epoch = 0; await_loop_after(epoch);) {
    const uint64_t gate = gate_++;
    epoch = epoch_of(gate);
    if ((gate & kOpen) != 0) take_part(thread);
    --gate_;
  }
}

// Returns false when the pool is stopping.
bool ThreadPool::await_loop_after(uint64_t epoch) {
  const auto started = [&] {
    const uint64_t gate = gate_;
    return epoch_of(gate) != epoch && (gate & kOpen) != 0;
  };
  if (spin_before_sleeping(started)) return true;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return stopping_ || epoch_of(gate_) != epoch; });
  --sleepers_;
  return !stopping_;
}

}  // namespace isoline
