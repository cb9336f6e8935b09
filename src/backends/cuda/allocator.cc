#include "backends/cuda/allocator.h"

#include <algorithm>

namespace isoline::backends::cuda {

Allocator::~Allocator() {
  if (stream_ != nullptr) stream_->drain();
}

std::byte* Allocator::allocate(size_t bytes) {
  constexpr size_t kAlignment = 256;
  const size_t taken = round_up(bytes, kAlignment);
  bytes_ += taken;
  if (stream_ == nullptr || bytes == 0) return nullptr;
  if (taken <= reserved_.size()) return std::exchange(reserved_, reserved_.subspan(taken)).data();
  return buffers_.emplace_back(stream_->gpu().allocate(bytes)).get();
}

size_t Allocator::count(const std::function<void(Allocator&)>& work) {
  Allocator counter(nullptr);
  work(counter);
  return counter.bytes();
}

void Allocator::reserve(size_t bytes) {
  if (stream_ == nullptr || bytes == 0) return;
  reserved_ = {buffers_.emplace_back(stream_->gpu().allocate(bytes)).get(), bytes};
}

void Allocator::defer(size_t parts, std::function<void(size_t)> fill) {
  if (stream_ == nullptr) return;
  fills_.push_back(std::move(fill));
  first_parts_.push_back(first_parts_.back() + parts);
}

void Allocator::fill_deferred(ThreadPool& pool) {
  const auto fills = std::exchange(fills_, {});
  const std::vector<size_t> firsts = std::exchange(first_parts_, {0});
  pool.for_each(firsts.back(), [&](size_t part, size_t /*thread*/) {
    const size_t index = std::ranges::upper_bound(firsts, part) - firsts.begin() - 1;
    fills[index](part - firsts[index]);
  });
}

}  // namespace isoline::backends::cuda
