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
  ~Allocator();

  const Stream* stream() const { return stream_; }
  size_t bytes() const { return bytes_; }

  std::byte* allocate(size_t bytes);
  template <typename T>
  T* allocate_array(size_t count) {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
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

  // What `work` would take.
  static size_t count(const std::function<void(Allocator&)>& work);
  // The next allocations, up to these bytes, share one of the driver's, which rounds each of its
  // larger ones up to 2 MiB.
  void reserve(size_t bytes);

  // Puts off filling some memory, so that the parts of all matrices are read side by side.
  void defer(size_t parts, std::function<void(size_t part)> fill);
  void fill_deferred(ThreadPool& pool);

 private:
  const Stream* stream_;
  std::vector<Buffer> buffers_;
  size_t bytes_ = 0;
  std::span<std::byte> reserved_;
  std::vector<std::function<void(size_t)>> fills_;
  std::vector<size_t> first_parts_{0};  // Of each of them, and then the end.
};

// For the kernels' arguments. The limits on models and steps keep every such size in range.
constexpr uint32_t u32(size_t size) { return static_cast<uint32_t>(size); }

// The same rows from this row and column on.
inline Rows shifted(Rows rows, size_t row, size_t column = 0) {
  if (rows.data != nullptr) rows.data += row * rows.stride + column * size_of(rows.type);
  return rows;
}

// Rows start on a line of the L2 cache.
constexpr uint32_t stride_for(size_t width, DType type) {
  return u32(round_up(round_up(width, kColumnUnit) * size_of(type), 128));
}

}  // namespace isoline::backends::cuda
