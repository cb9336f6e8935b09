#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace isoline {

// Runs loops on the calling thread and on persistent workers, one loop at a time.
//
// Each thread starts on its own contiguous share of the indices, which keeps memory streams
// sequential, and then steals from a few other shares. Finished calls are counted up a tree, so the
// cost of a loop grows with the logarithm of the pool's size. A loop waits for calls and not for
// workers, so a worker that has no core to run on delays nobody.
class ThreadPool {
 public:
  static constexpr size_t kFanIn = 8;  // Of that tree.

  explicit ThreadPool(size_t threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  virtual ~ThreadPool();

  size_t size() const { return shares_.size(); }

  // Gives each worker a core of its own, and leaves the first to the caller. It does so only if the
  // pool has a thread for each of the caller's cores: with fewer, other processes would pin theirs
  // to the same ones.
  void pin_workers();

  // Calls body(index, thread) for each index below `count`, with denormals flushed. Calls that
  // overlap have different values of `thread`, all below size(). After an exception it starts no
  // more calls, and rethrows the first.
  template <typename Body>
  void for_each(size_t count, const Body& body) {
    run(count, {&body, [](const void* erased, size_t index, size_t thread) {
                  (*static_cast<const Body*>(erased))(index, thread);
                }});
  }

 protected:
  struct Loop {
    const void* body;
    void (*call)(const void* body, size_t index, size_t thread);
  };

  // Of the share that a thread tries next, from its own. Beyond its neighbours, it goes on share by
  // share only while it finds work.
  static constexpr size_t next_distance(size_t distance, bool found_work) {
    return found_work || distance < kFanIn ? distance + 1 : 2 * distance;
  }

  // benchmarks/many_cores.cc replaces it, to time each call.
  virtual void run(size_t count, Loop loop);

 private:
  static constexpr size_t kCacheLine = 64;

  // Calls are numbered across all loops. So nothing is reset between loops, and a worker that comes
  // too late finds its loop's tickets taken.
  struct Tickets {
    uint64_t first;
    uint64_t end;
  };

  struct alignas(kCacheLine) Counter {
    std::atomic<uint64_t> value{0};
  };

  uint64_t first_of(size_t share, Tickets tickets) const;
  void take_part(size_t thread, Tickets tickets);
  bool take_from(size_t share, size_t thread, Tickets tickets);
  void call(size_t index, size_t thread);
  void count_finished(size_t share, uint64_t calls, Tickets tickets);
  void serve(size_t thread);
  bool await_tickets_after(uint64_t end);
  void stop();

  // What the caller writes and all workers poll.
  alignas(kCacheLine) std::atomic<uint64_t> first_{0};
  std::atomic<uint64_t> end_{0};
  Loop loop_{};
  std::atomic<bool> has_failed_{false};

  Counter finished_;                // The end of the last loop that has finished.
  std::vector<Counter> shares_;     // Each one's next ticket, unless that is before its first.
  std::vector<Counter> subtotals_;  // The tree, level by level. Zeros between loops.
  std::atomic<size_t> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace isoline
