#include "emulator/traffic.h"

#include <algorithm>
#include <set>

namespace isoline::emulator {
namespace {

constexpr size_t kBanks = 32;
constexpr size_t kSectorWords = 8;

// A pass serves one word of each bank.
void count_passes(const std::set<uint64_t>& words, Traffic& traffic) {
  std::array<size_t, kBanks> by_bank{};
  for (const uint64_t word : words) ++by_bank[word % kBanks];
  traffic.shared_passes += std::ranges::max(by_bank);
  traffic.least_shared_passes += (words.size() + kBanks - 1) / kBanks;
}

void count_sectors(const std::set<uint64_t>& words, Traffic& traffic) {
  std::set<uint64_t> sectors;
  for (const uint64_t word : words) sectors.insert(word / kSectorWords);
  traffic.sectors += sectors.size();
  traffic.least_sectors += (words.size() + kSectorWords - 1) / kSectorWords;
}

}  // namespace

void TrafficMeter::record(bool is_shared, const void* site, uint32_t lane, uint64_t address,
                          uint32_t bytes) {
  sites_[{is_shared, site}][lane].push_back({address, bytes});
}

void TrafficMeter::settle(Traffic& traffic) {
  for (const auto& [site, lanes] : sites_) {
    const bool is_shared = site.first;
    const std::vector<Access>& busiest =
        *std::ranges::max_element(lanes, {}, &std::vector<Access>::size);
    for (size_t turn = 0; turn < busiest.size(); ++turn) {
      // Shared memory takes 16-byte accesses a quarter of a warp at a time, and 8-byte ones a half.
      const size_t together = is_shared ? std::min<size_t>(128 / busiest[turn].bytes, 32) : 32;
      std::set<uint64_t> words;
      for (size_t lane = 0; lane < lanes.size(); ++lane) {
        if (turn < lanes[lane].size()) {
          const auto [address, bytes] = lanes[lane][turn];
          for (uint64_t word = address / 4; 4 * word < address + bytes; ++word) words.insert(word);
        }
        if ((lane + 1) % together != 0) continue;
        is_shared ? count_passes(words, traffic) : count_sectors(words, traffic);
        words.clear();
      }
    }
  }
  sites_.clear();
}

}  // namespace isoline::emulator
