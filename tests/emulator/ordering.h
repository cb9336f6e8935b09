#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace isoline::emulator {

inline constexpr uint32_t kMostWarps = 32;
inline constexpr uint32_t kMostMbarriers = 16;

// Vector clocks for the warps of a block. An access is stamped with `now`, and a warp may follow it
// only if synchronization has carried a later time to it from the access's source.
class Ordering {
 public:
  // The warps are the first sources. Then come each mbarrier's copy_asyncs; all of these again, for
  // what a proxy fence has covered; each mbarrier's bulk copies; and atomics.
  static constexpr uint32_t kCopies = kMostWarps;
  static constexpr uint32_t kFenced = kCopies + kMostMbarriers;
  static constexpr uint32_t kBulkCopies = 2 * kFenced;
  static constexpr uint32_t kAtomics = kBulkCopies + kMostMbarriers;
  using Clock = std::array<uint32_t, kAtomics + 1>;

  void begin_block(uint32_t warps) {
    now_ = 0;
    warps_ = warps;
    std::fill_n(clocks_.begin(), warps, Clock{});
  }

  uint32_t now() const { return now_; }
  bool follows(uint32_t warp, uint32_t source, uint32_t time) const {
    return time < clocks_[warp][source];
  }

  void release(uint32_t warp, Clock& into) {
    clocks_[warp][warp] = ++now_;
    join(into, clocks_[warp]);
  }
  void acquire(uint32_t warp, const Clock& from) { join(clocks_[warp], from); }
  void publish(uint32_t source, Clock& into) { into[source] = ++now_; }
  void fence(uint32_t warp) {
    Clock& clock = clocks_[warp];
    std::copy_n(clock.begin(), kFenced, clock.begin() + kFenced);
    clock[kFenced + warp] = ++now_;
  }
  uint32_t warps() const { return warps_; }

 private:
  static void join(Clock& into, const Clock& from) {
    for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], from[i]);
  }

  uint32_t now_ = 0;
  uint32_t warps_ = 0;
  std::array<Clock, kMostWarps> clocks_{};
};

}  // namespace isoline::emulator
