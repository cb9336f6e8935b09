#include "base/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/flush_denormals.h"
#include "base/spin.h"
#include "base/topology.h"

namespace isoline {

ThreadPool::ThreadPool(size_t threads)
    : shares_(std::max<size_t>(threads, 1)), subtotals_(shares_.size()) {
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

void ThreadPool::pin_workers() {
  const std::vector<Core> cores = cores_in_affinity_mask();
  if (cores.size() != size()) return;
  for (size_t thread = 1; thread < size(); ++thread) pin(workers_[thread - 1], cores[thread]);
}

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

  const uint64_t first = end_.load(std::memory_order_relaxed);
  const Tickets tickets{first, first + count};
  loop_ = loop;
  first_.store(first, std::memory_order_relaxed);
  end_ = tickets.end;
  if (sleepers_ != 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  take_part(0, tickets);
  // What is left may be the share of a worker that has no core, so the caller looks at them all.
  const auto is_finished = [&] { return finished_.value == tickets.end; };
  for (size_t share = kFanIn; share < size() && !is_finished(); ++share) {
    take_from(share, 0, tickets);
  }
  while (!spin_briefly(is_finished)) {
  }
  if (!has_failed_) return;
  has_failed_ = false;
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

uint64_t ThreadPool::first_of(size_t share, Tickets tickets) const {
  return tickets.first + (tickets.end - tickets.first) * std::min(share, size()) / size();
}

void ThreadPool::take_part(size_t thread, Tickets tickets) {
  for (size_t distance = 0; distance < size() && end_ == tickets.end;) {
    distance = next_distance(distance, take_from((thread + distance) % size(), thread, tickets));
  }
}

// Returns whether anything was left of the share.
bool ThreadPool::take_from(size_t share, size_t thread, Tickets tickets) {
  const uint64_t first = first_of(share, tickets);
  const uint64_t end = first_of(share + 1, tickets);
  if (first == end) return false;
  std::atomic<uint64_t>& next = shares_[share].value;
  uint64_t calls = 0;
  for (uint64_t seen = next.load(std::memory_order_relaxed); seen < end;) {
    const uint64_t ticket = std::max(seen, first);
    if (!next.compare_exchange_weak(seen, ticket + 1, std::memory_order_relaxed)) continue;
    call(ticket - tickets.first, thread);
    ++calls;
    seen = next.load(std::memory_order_relaxed);
  }
  if (calls > 0) count_finished(share, calls, tickets);
  return calls > 0;
}

void ThreadPool::call(size_t index, size_t thread) {
  if (has_failed_.load(std::memory_order_relaxed)) return;
  try {
    loop_.call(loop_.body, index, thread);
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
}

// Whoever completes a node of the tree clears it, and carries its total to the next level.
void ThreadPool::count_finished(size_t share, uint64_t calls, Tickets tickets) {
  Counter* level = subtotals_.data();
  for (size_t width = kFanIn; calls < tickets.end - tickets.first; width *= kFanIn) {
    const size_t node = share / width;
    const uint64_t all = first_of((node + 1) * width, tickets) - first_of(node * width, tickets);
    std::atomic<uint64_t>& subtotal = level[node].value;
    if (subtotal.fetch_add(calls, std::memory_order_acq_rel) + calls < all) return;
    subtotal.store(0, std::memory_order_relaxed);
    calls = all;
    level += ceil_div(size(), width);
  }
  finished_.value.store(tickets.end, std::memory_order_release);
}

void ThreadPool::serve(size_t thread) {
  const FlushDenormals flush;
  for (uint64_t end = 0; await_tickets_after(end);) {
    end = end_;
    // Unless it is this loop's, it is a later one's, and so not before the end.
    const uint64_t first = first_.load(std::memory_order_relaxed);
    if (first < end) take_part(thread, {first, end});
  }
}

// Returns false when the pool is stopping.
bool ThreadPool::await_tickets_after(uint64_t end) {
  const auto has_more = [&] { return end_ != end; };
  if (spin_before_sleeping(has_more)) return true;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return stopping_ || has_more(); });
  --sleepers_;
  return !stopping_;
}

}  // namespace isoline
