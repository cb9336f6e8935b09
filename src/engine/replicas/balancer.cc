#include "engine/replicas/balancer.h"

#include <cstring>

#include "engine/scheduling/prefixes.h"

namespace isoline::engine {

Balancer::Balancer(size_t replicas, size_t cache_blocks) {
  constexpr size_t kMostSlots = size_t{1} << 18U;
  seen_.assign(replicas,
               std::vector<uint64_t>(replicas > 1 ? std::min(2 * cache_blocks, kMostSlots) : 0));
}

size_t Balancer::cached_blocks(size_t replica, std::span<const uint64_t> prefixes) const {
  const std::vector<uint64_t>& seen = seen_[replica];
  while (!prefixes.empty() && seen[prefixes.back() % seen.size()] != prefixes.back())
    prefixes = prefixes.first(prefixes.size() - 1);
  return prefixes.size();
}

size_t Balancer::choose(Sequence& sequence, Backlogs& backlogs) {
  if (seen_.size() == 1) return 0;
  std::vector<uint64_t> prefixes(sequence.first_output / backends::kBlockTokens);
  for (size_t block = 0; block < prefixes.size(); ++block) {
    std::memcpy(&prefixes[block], digest_before(sequence, block + 1).data(), sizeof(uint64_t));
  }
  size_t best = 0;
  size_t least = SIZE_MAX;
  for (size_t turn = 0; turn < seen_.size(); ++turn) {
    const size_t replica = (first_ + turn) % seen_.size();
    if (!backlogs[replica]) continue;
    const size_t cost = *backlogs[replica] + sequence.tokens.size() -
                        cached_blocks(replica, prefixes) * backends::kBlockTokens;
    if (cost < least) std::tie(best, least) = std::pair(replica, cost);
  }
  first_ = best + 1;
  backlogs[best] = least + kTokensPerSequence;
  for (const uint64_t prefix : prefixes) seen_[best][prefix % seen_[best].size()] = prefix;
  return best;
}

}  // namespace isoline::engine
