#pragma once

#include <bit>
#include <cstddef>
#include <vector>

#include "emulator/ordering.h"

namespace isoline::emulator {

// A block's shared memory, which knows each word's last writer and its readers since. So any race
// is found, whichever thread runs first.
class SharedMemory {
 public:
  // wgmma reads through the async proxy, and on behalf of a whole warp.
  enum class Access : uint8_t { kRead, kAsyncRead, kWrite, kAtomic, kStartCopy };

  explicit SharedMemory(const Ordering& ordering) : ordering_(ordering) {}

  void begin_block(size_t bytes) {
    bytes_.assign(bytes, std::byte{0xFF});
    words_.assign(bytes / 4 + 1, {});
    reads_.resize(std::max(reads_.size(), ordering_.warps() * words_.size()));
  }
  std::byte* at(uint32_t offset) { return &bytes_[offset]; }

  // What is wrong with the access, or null.
  const char* touch(Access access, uint32_t thread, uint32_t offset, uint32_t bytes) {
    if (size_t{offset} + bytes > bytes_.size()) return "an access beyond shared memory";
    const uint32_t warp = thread / 32;
    const uint32_t self = access == Access::kAtomic ? Ordering::kAtomics * 32 : thread;
    for (uint32_t i = offset / 4; i < (offset + bytes + 3) / 4; ++i) {
      Word& word = words_[i];
      if (word.is_in_flight) {
        return "a use of shared memory that an asynchronous copy has not been waited for";
      }
      if (word.writer != kNobody) {
        const uint32_t source = word.writer / 32;
        if (word.writer != self && !ordering_.follows(warp, source, word.time)) return kRace;
        if (access == Access::kAsyncRead && source < Ordering::kFenced &&
            !ordering_.follows(warp, Ordering::kFenced + source, word.time)) {
          return "an asynchronous read of shared memory, without a proxy fence since its writing";
        }
      }
      if (access <= Access::kAsyncRead) {
        note_read(i, warp, access == Access::kRead ? thread % 32 : kSeveral);
        continue;
      }
      if (!follows_readers(i, thread)) return kRace;
      word = {ordering_.now(), 0, static_cast<uint16_t>(self), access == Access::kStartCopy};
    }
    return nullptr;
  }

  // The copy counts as written now, by that thread or other source times 32.
  std::byte* end_copy(uint32_t writer, uint32_t offset, uint32_t bytes) {
    std::fill_n(&words_[offset / 4], bytes / 4,
                Word{ordering_.now(), 0, static_cast<uint16_t>(writer)});
    return at(offset);
  }

 private:
  static constexpr const char* kRace = "a race in shared memory";
  static constexpr uint16_t kNobody = 0xFFFF;
  static constexpr uint32_t kSeveral = 32;

  struct Word {
    uint32_t time = 0;
    uint32_t reading_warps = 0;
    uint16_t writer = kNobody;
    bool is_in_flight = false;
  };
  // A warp's latest. Reads that the warp's own synchronization has passed need no record.
  struct Read {
    uint32_t time : 26;
    uint32_t lane : 6;
  };

  void note_read(uint32_t word, uint32_t warp, uint32_t lane) {
    Read& read = reads_[warp * words_.size() + word];
    const bool has_company = (words_[word].reading_warps >> warp & 1U) != 0 && read.lane != lane &&
                             !ordering_.follows(warp, warp, read.time);
    read = {ordering_.now() & 0x3FF'FFFFU, (has_company ? kSeveral : lane) & 0x3FU};
    words_[word].reading_warps |= 1U << warp;
  }

  bool follows_readers(uint32_t word, uint32_t thread) const {
    for (uint32_t warps = words_[word].reading_warps; warps != 0; warps &= warps - 1) {
      const uint32_t warp = std::countr_zero(warps);
      const Read read = reads_[warp * words_.size() + word];
      const bool is_own = warp == thread / 32 && read.lane == thread % 32;
      if (!is_own && !ordering_.follows(thread / 32, warp, read.time)) return false;
    }
    return true;
  }

  const Ordering& ordering_;
  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  std::vector<Read> reads_;
};

}  // namespace isoline::emulator
