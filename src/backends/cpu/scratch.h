#pragma once

#include <algorithm>
#include <cstddef>

#include "base/arithmetic.h"
#include "base/memory.h"

namespace isoline::backends::cpu {

// Lays out arrays one after another, each on its own cache lines.
class ScratchLayout {
 public:
  // Returns the array's offset.
  template <typename T>
  size_t add(size_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up(count * sizeof(T), 64);
    return offset;
  }

  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// Working memory that the fused ops take turns to use. They reserve it as they are built, so that
// a step allocates nothing. Only AdaptedRows grows its own later, for a wider adapter.
class Scratch {
 public:
  explicit Scratch(size_t copies) : copies_(copies) {}

  void reserve(size_t bytes) {
    if (bytes <= stride_) return;
    stride_ = round_up(bytes, 4096);
    memory_ = PageBuffer(copies_ * stride_);
  }

  template <typename T>
  T* at(size_t copy, size_t offset) const {
    return reinterpret_cast<T*>(memory_.data() + copy * stride_ + offset);
  }

 private:
  size_t copies_;
  size_t stride_ = 0;
  PageBuffer memory_;
};

}  // namespace isoline::backends::cpu
