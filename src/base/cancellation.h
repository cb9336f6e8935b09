#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <utility>

namespace isoline {

// Shared between whoever waits for some work and whoever does it. Copies are one.
class Cancellation {
 public:
  void cancel() const { *cancelled_ = true; }
  bool cancelled() const { return *cancelled_; }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
};

// Not an Error, so that no handler of bad input takes it for that.
class Cancelled : public std::exception {
 public:
  const char* what() const noexcept override { return "the work was cancelled"; }
};

// While a scope lasts, the long loops on its thread stop once its cancellation is set.
class CancellationScope {
 public:
  explicit CancellationScope(const Cancellation& cancellation)
      : outer_(std::exchange(current, &cancellation)) {}
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope() { current = outer_; }

  // For a C library's callback, which must not throw.
  static bool is_cancelled() { return current != nullptr && current->cancelled(); }

 private:
  static inline thread_local const Cancellation* current = nullptr;
  const Cancellation* outer_;
};

inline void throw_if_cancelled() {
  if (CancellationScope::is_cancelled()) throw Cancelled();
}

}  // namespace isoline
