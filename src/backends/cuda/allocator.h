#pragma once

#include <functional>
#include <vector>

#include "backends/cuda/kernels/args.h"
#include "backends/cuda/stream.h"

namespace isoline::backends::cuda {

// Owns a backend's memory on the GPU. Without a stream it only counts, gives null pointers and
// reads no weights, so the code that loads a model also tells its footprint.
class Allocator {
 public:
  explicit Allocator(const Stream* stream) : stream_(stream) {}
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  ~Allocator() {
    if (stream_ != nullptr) stream_->drain();
  }

  const Stream* stream() const { return stream_; }
  size_t bytes() const { return bytes_; }

  std::byte* allocate(size_t bytes) {
    bytes_ += bytes;
    return stream_ != nullptr ? buffers_.emplace_back(stream_->gpu().allocate(bytes)).get()
                              : nullptr;
  }

  // `count` elements that make() returns, padded with zeros.
  template <typename Make, typename T = typename std::invoke_result_t<Make>::value_type>
  const T* constant(size_t count, const Make& make) {
    const size_t padded = round_up(count, kColumnUnit);
    std::byte* data = allocate(padded * sizeof(T));
    if (stream_ != nullptr) {
      std::vector<T> values = make();
      values.resize(padded);
      stream_->upload(data, std::as_bytes(std::span(values)));
    }
    return reinterpret_cast<const T*>(data);
  }

 private:
  const Stream* stream_;
  std::vector<Buffer> buffers_;
  size_t bytes_ = 0;
};

// For the kernels' arguments. The limits on models and steps keep every such size in range.
constexpr uint32_t u32(size_t size) { return static_cast<uint32_t>(size); }

}  // namespace isoline::backends::cuda
