#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace isoline::emulator {

// A block's shared memory, which knows for each word who has touched it since the last barrier.
// Only a barrier orders threads here, so any race is found, whichever thread runs first.
class SharedMemory {
 public:
  enum class Access : uint8_t { kRead, kWrite, kAtomic, kStartCopy, kEndCopy };

  void begin_block(size_t bytes) {
    bytes_.assign(bytes, std::byte{0xFF});
    words_.resize(std::max(words_.size(), bytes / 4 + 1));
    pass_barrier();
  }
  void pass_barrier() { ++epoch_; }
  void forget_copies() { words_.clear(); }
  std::byte* at(uint32_t offset) { return &bytes_[offset]; }

  // What is wrong with the access, or null.
  const char* touch(Access access, uint16_t thread, uint32_t offset, uint32_t bytes) {
    if (size_t{offset} + bytes > bytes_.size()) return "an access beyond shared memory";
    for (uint32_t i = offset / 4; i < (offset + bytes + 3) / 4; ++i) {
      Word& word = words_[i];
      if (word.epoch != epoch_) word = {epoch_, kNobody, kNobody, word.is_in_flight};
      if (word.is_in_flight && access != Access::kEndCopy) {
        return "a use of shared memory that an asynchronous copy has not been waited for";
      }
      const uint16_t self = access == Access::kAtomic ? kAtomics : thread;
      if (word.writer != kNobody && word.writer != self) return kRace;
      if (access == Access::kRead) {
        word.reader = word.reader == kNobody || word.reader == thread ? thread : kSeveral;
        continue;
      }
      if (word.reader != kNobody && word.reader != thread) return kRace;
      word.writer = self;
      word.is_in_flight = access == Access::kStartCopy;
    }
    return nullptr;
  }

 private:
  static constexpr const char* kRace = "a race in shared memory";
  static constexpr uint16_t kNobody = 0xFFFF;
  static constexpr uint16_t kSeveral = 0xFFFE;
  static constexpr uint16_t kAtomics = 0xFFFD;

  struct Word {
    uint64_t epoch = 0;
    uint16_t writer = kNobody;
    uint16_t reader = kNobody;
    bool is_in_flight = false;
  };

  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  uint64_t epoch_ = 0;
};

}  // namespace isoline::emulator
