#pragma once

#include "backends/cpu/kernels/vec.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kCacheLine = 64;

// How far ahead of its use a stream is best prefetched. A whole panel ahead is up to 30% slower.
inline constexpr size_t kStreamBytes = 2048;

// A Zen 3 core reads four streams half as fast again as one, and a Zen 5 core is fastest with one.
// The width of the vectors stands in for the core.
inline constexpr bool kPrefersStreams = kLanes == 8;

// Several streams are read in turns of this much.
inline constexpr size_t kTurnBytes = 1024;

// The processor prefetches each stream by itself. Asking for more lines than it can track, in all
// the streams together, only hinders that.
constexpr size_t lead_for(size_t streams) { return kTurnBytes / streams; }

// Into L2. GCC drops a call to this that it has not inlined, as having no effect.
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a hint, never dereferenced.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// The address `lead` bytes past `at`, in a stream that goes on at `prefetch_next` after `end`.
[[gnu::always_inline]] inline uintptr_t ahead_of(const std::byte* at, size_t lead,
                                                 const std::byte* end,
                                                 const std::byte* prefetch_next) {
  const auto left = static_cast<size_t>(end - at);
  return left > lead ? reinterpret_cast<uintptr_t>(at) + lead
                     : reinterpret_cast<uintptr_t>(prefetch_next) + lead - left;
}

// Each row of an epilogue is in another page, and seldom in this core's caches. Asked for tile by
// tile, the rows arrive while the matmul computes.
[[gnu::noinline]] inline void prefetch_rows(const Epilogue& e, size_t first, size_t count) {
  const auto fetch = [](const void* start, size_t bytes) __attribute__((always_inline)) {
    for (size_t at = 0; at < bytes; at += kCacheLine)
      prefetch(reinterpret_cast<uintptr_t>(start) + at);
  };
  for (size_t row = first; row < first + count; ++row) {
    fetch(e.out.data + row * e.out_stride,
          kPanelWidth * (e.out.encoding == Encoding::kBf16 ? 2 : 4));
    if (e.residual != nullptr) fetch(e.residual + row * e.residual_stride, kPanelWidth * 4);
  }
  asm volatile("");  // Else GCC drops the call.
}

// Prefetches a line for each line read.
struct LinePrefetcher {
  uintptr_t address;

  template <size_t kBytesRead>
  [[gnu::always_inline]] void keep_up() {
#pragma GCC unroll 8
    for (size_t done = 0; done < kBytesRead; done += kCacheLine) prefetch(address + done);
    address += kBytesRead;
  }
};

// Prefetches a line for each line read, from each stream in turn.
struct RoundRobinPrefetcher {
  PrefetchStreams prefetch_streams;

  template <size_t kBytesRead>
  [[gnu::always_inline]] void keep_up() {
#pragma GCC unroll 8
    for (size_t done = 0; done < kBytesRead; done += kCacheLine) {
      const auto [first, second, third, fourth] = prefetch_streams.next;
      prefetch(first);
      prefetch_streams = {second, third, fourth, first + kCacheLine};
    }
  }
};

// Spreads the prefetching of some bytes evenly over a number of calls.
class SpreadPrefetcher {
 public:
  SpreadPrefetcher(const std::byte* start, size_t bytes, size_t calls)
      : address_(reinterpret_cast<uintptr_t>(start) << 8U),
        lines_((bytes - 1) / (calls * kCacheLine) + 1),
        advance_((bytes << 8U) / (calls * lines_)) {}

  [[gnu::always_inline]] void keep_up() {
    size_t left = lines_;
    do {
      prefetch(address_ >> 8U);
      address_ += advance_;
    } while (--left > 0);
  }

 private:
  uintptr_t address_;  // In 256ths of a byte.
  size_t lines_;       // For each call.
  uintptr_t advance_;
};

// Pulls in what comes next at the pace at which a matmul moves through its own weights, so that
// memory is busy all the while, however many tiles there are.
class Prefetcher {
 public:
  // The matmul reads `reads` bytes of weights for each byte to prefetch.
  Prefetcher(const std::byte* start, size_t reads) : advance_((kCacheLine << 8U) / reads) {
    restart(reinterpret_cast<uintptr_t>(start));
  }

  void restart(uintptr_t start) { address_ = start << 8U; }

  template <size_t kBytesRead>
  [[gnu::always_inline]] void keep_up() {
#pragma GCC unroll 8
    for (size_t done = 0; done < kBytesRead; done += kCacheLine) {
      prefetch(address_ >> 8U);
      address_ += kBytesRead < kCacheLine ? advance_ * kBytesRead / kCacheLine : advance_;
    }
  }

  // `keep_up` for a tile that has no loads to spare. When many tiles share out the lines, one at a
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
};

}  // namespace isoline::backends::cpu::ISOLINE_ISA
