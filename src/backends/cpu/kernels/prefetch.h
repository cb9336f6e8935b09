#pragma once

#include "backends/cpu/kernels/vec.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kCacheLine = 64;

// How far ahead of its use a stream is best prefetched. A whole panel ahead is up to 30% slower.
inline constexpr size_t kStreamBytes = 2048;

// Into L2. GCC drops a call to this that it has not inlined, as having no effect.
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a hint, never dereferenced.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// A Zen 3 core reads one stream at two thirds of the speed of four. So while one window of a long
// stream is read, the next is prefetched as four quarters side by side. This is the line to ask for
// in place of the one at `address`.
[[gnu::always_inline]] inline uintptr_t fanned_out(uintptr_t address) {
  constexpr size_t kWays = 4;
  const size_t line = address % kWindowBytes / kCacheLine;
  return (address / kWindowBytes + 1) * kWindowBytes + line % kWays * (kWindowBytes / kWays) +
         line / kWays * kCacheLine;
}

// That gains with one row and not with four. It is untimed with other vectors than AVX2's.
constexpr bool may_fan_out(size_t rows) { return kLanes == 8 && rows == 1; }

// Pulls in what comes next at the pace at which a product moves through its own weights, so that
// memory is busy all the while, however many tiles there are.
class Prefetcher {
 public:
  // The product reads `reads` bytes of weights for each byte to prefetch.
  Prefetcher(const std::byte* start, size_t reads, bool fans_out)
      : advance_((kCacheLine << 8U) / reads), fans_out_(fans_out) {
    restart(reinterpret_cast<uintptr_t>(start));
  }

  void restart(uintptr_t start) { address_ = start << 8U; }

  [[gnu::always_inline]] void touch(uintptr_t address) const {
    prefetch(fans_out_ ? fanned_out(address) : address);
  }

  template <size_t kBytesRead, bool kMayFanOut = false>
  [[gnu::always_inline]] void keep_up() {
#pragma GCC unroll 8
    for (size_t done = 0; done < kBytesRead; done += kCacheLine) {
      kMayFanOut ? touch(address_ >> 8U) : prefetch(address_ >> 8U);
      address_ += kBytesRead < kCacheLine ? advance_ * kBytesRead / kCacheLine : advance_;
    }
  }

  // The same, for a tile that has no loads to spare. When many tiles share out the lines, one at a
  // time is enough.
  template <size_t kBytesRead>
  [[gnu::always_inline]] void keep_up_sparingly() {
    if (advance_ * kBytesRead > (kCacheLine << 8U) * kCacheLine) return keep_up<kBytesRead>();
    prefetch(address_ >> 8U);
    address_ += advance_ * kBytesRead / kCacheLine;
  }

 private:
  uintptr_t address_ = 0;  // In 256ths of a byte.
  uintptr_t advance_;
  bool fans_out_;
};

}  // namespace isoline::backends::cpu::ISOLINE_ISA
