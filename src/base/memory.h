#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace isoline {

// Zeroed memory straight from the kernel. A page costs nothing until it is touched, and a large
// buffer gets huge pages where the kernel offers them.
class PageBuffer {
 public:
  PageBuffer() = default;
  explicit PageBuffer(size_t bytes);

  std::byte* data() const { return start_; }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(start_);
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Unmap> mapping_{nullptr, Unmap{0}};
  std::byte* start_ = nullptr;
};

// Such as "1.11 GiB".
std::string format_bytes(size_t bytes);

}  // namespace isoline
