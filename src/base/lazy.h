#pragma once

#include <functional>
#include <mutex>
#include <optional>

namespace isoline {

// A value that the first thread to ask for it computes. If that throws, the next one tries again.
template <typename T>
class Lazy {
 public:
  explicit Lazy(std::function<T()> compute) : compute_(std::move(compute)) {}

  const T& get() const {
    const std::scoped_lock lock(mutex_);
    if (!value_) value_ = compute_();
    return *value_;
  }

 private:
  std::function<T()> compute_;
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
};

}  // namespace isoline
