#pragma once

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <vector>

#include "base/range.h"
#include "emulator/memory.h"

namespace isoline::emulator {

// Finds two blocks, of one launch or of two that may overlap, that touch the same bytes of global
// memory, unless both only read, or is_last_block has ordered them. Blocks run one after another. A
// *run* is a block's work up to its next is_last_block, and runs are numbered across all launches.
class BlockRaces {
 public:
  // See Launch::unordered.
  void begin_launch(uint64_t unordered) {
    earlier_.push_front({first_, run_ + 1 - first_});
    earlier_.resize(64);
    unordered_.clear();
    for (; unordered != 0; unordered &= unordered - 1) {
      unordered_.push_back(earlier_[std::countr_zero(unordered)]);
    }
    first_ = run_ + 1;
    followers_.clear();
    arrived_.clear();
  }
  void begin_block() {
    block_ = run_ + 1;
    begin_run();
  }

  void arrive(const void* counter, bool is_last) {
    arrived_[counter].push_back(run_);
    if (is_last) {
      for (const uint32_t run : std::exchange(arrived_[counter], {}))
        followers_[run - first_] = block_;
    }
    begin_run();
  }

  bool is_race(uint64_t address, uint32_t bytes, bool writes) {
    WordHistory* word = history_of(address);
    const auto mask = static_cast<uint8_t>(bytes >= 4 ? 0xFU : ((1U << bytes) - 1) << address % 4);
    for (const WordHistory* end = word + (bytes + 3) / 4; word != end; ++word) {
      if (conflicts(word->written, mask) || (writes && conflicts(word->read, mask))) return true;
      // The launch's first run stays on record, since only another block's can race with it.
      WordHistory::Use& use = writes ? word->written : word->read;
      if (use.run < first_) use = {run_, 0};
      use.bytes |= mask;
    }
    return false;
  }

  bool is_from_last_launch(uint64_t address) const {
    const WordHistory::Use written = history_of(address)->written;
    return written.bytes != 0 && earlier_.front().contains(written.run);
  }

 private:
  void begin_run() {
    ++run_;
    followers_.push_back(0);
  }

  bool conflicts(WordHistory::Use use, uint8_t mask) const {
    if ((use.bytes & mask) == 0) return false;
    if (use.run >= first_) return use.run < block_ && followers_[use.run - first_] != block_;
    return std::ranges::any_of(unordered_, [&](Range runs) { return runs.contains(use.run); });
  }

  uint32_t run_ = 0;
  uint32_t first_ = 0;               // The launch's first run.
  uint32_t block_ = 0;               // The block's.
  std::vector<uint32_t> followers_;  // By run of the launch, the block that has waited for it.
  std::map<const void*, std::vector<uint32_t>> arrived_;
  std::deque<Range> earlier_;  // The runs of the last launches, from the latest back.
  std::vector<Range> unordered_;
};

}  // namespace isoline::emulator
