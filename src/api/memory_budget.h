#pragma once

#include <atomic>
#include <memory>

namespace isoline::api {

// Bytes that replies or requests may hold between them. Copies are one, and any thread may use it.
class MemoryBudget {
 public:
  // What one of them holds. It goes back when the lease does.
  class Lease;

  explicit MemoryBudget(size_t bytes) : limit_(bytes) {}
  size_t limit() const { return limit_; }

 private:
  size_t limit_;
  std::shared_ptr<std::atomic<size_t>> held_ = std::make_shared<std::atomic<size_t>>(0);
};

class MemoryBudget::Lease {
 public:
  explicit Lease(MemoryBudget budget) : budget_(std::move(budget)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { *budget_.held_ -= bytes_; }

  // Grows to this size. False, and no change, if the others leave too little.
  bool cover(size_t bytes) {
    if (bytes <= bytes_) return true;
    const size_t more = bytes - bytes_;
    size_t held = *budget_.held_;
    do {
      if (more > budget_.limit_ - held) return false;
    } while (!budget_.held_->compare_exchange_weak(held, held + more));
    bytes_ = bytes;
    return true;
  }

 private:
  MemoryBudget budget_;
  size_t bytes_ = 0;
};

}  // namespace isoline::api
