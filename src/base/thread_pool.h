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
// sequential, and then takes from the others' shares. A loop waits only for workers that joined it,
// so a worker that has no core to run on delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(size_t threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  size_t size() const { return shares_.size(); }

  // Calls body(index, thread) for each index below `count`, with denormals flushed. Calls that
  // overlap have different values of `thread`, all below size(). Rethrows the first exception.
  template <typename Body>
  void for_each(size_t count, const Body& body) {
    run(count, {&body, [](const void* erased, size_t index, size_t thread) {
                  (*static_cast<const Body*>(erased))(index, thread);
                }});
  }

 private:
  static constexpr size_t kCacheLine = 64;

  struct Loop {
    const void* body;
    void (*call)(const void* body, size_t index, size_t thread);
  };

  struct alignas(kCacheLine) Share {
    std::atomic<size_t> next;
    size_t end;
  };

  void run(size_t count, Loop loop);
  void take_part(size_t thread);
  void serve(size_t thread);
  bool await_loop_after(uint64_t epoch);
  void stop();

  // The loop's number, whether it may still be joined, and how many workers are inside it.
  alignas(kCacheLine) std::atomic<uint64_t> gate_{0};
  Loop loop_{};

  alignas(kCacheLine) std::vector<Share> shares_;
  std::atomic<size_t> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace isoline
