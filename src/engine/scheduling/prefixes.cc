#include "engine/scheduling/prefixes.h"

#include <algorithm>

namespace isoline::engine {
namespace {

Digest extend_digest(const Sequence& sequence, size_t length) {
  const size_t first = last_block(length) * backends::kBlockTokens;
  Hasher hasher;
  hasher.add(sequence.prefixes[last_block(length)]);
  hasher.add(std::as_bytes(std::span(sequence.tokens).subspan(first, length - first)));
  for (const auto& [place, digest] : sequence.encoder_digests) {
    if (place.first >= first && place.first < length)
      hasher.add(std::to_string(place.first)).add(digest);
  }
  return hasher.finish();
}

}  // namespace

std::span<const TokenId> cache_tokens_of(Sequence& sequence) {
  std::vector<TokenId>& cache_tokens = sequence.cache_tokens;
  if (!sequence.is_multimodal()) return sequence.tokens;
  cache_tokens.insert(cache_tokens.end(), sequence.tokens.begin() + std::ssize(cache_tokens),
                      sequence.tokens.end());
  return cache_tokens;
}

std::span<const TokenId> tokens_of_block(Sequence& sequence, size_t block, size_t end) {
  const size_t first = block * backends::kBlockTokens;
  return cache_tokens_of(sequence).subspan(first, std::min(backends::kBlockTokens, end - first));
}

const Digest& digest_before(Sequence& sequence, size_t block) {
  std::vector<Digest>& prefixes = sequence.prefixes;
  if (prefixes.empty()) prefixes.push_back(sequence.cache_namespace);
  while (prefixes.size() <= block) {
    prefixes.push_back(extend_digest(sequence, prefixes.size() * backends::kBlockTokens));
  }
  return prefixes[block];
}

Digest prefix_digest(Sequence& sequence, size_t length) {
  const Digest& whole_blocks = digest_before(sequence, length / backends::kBlockTokens);
  return length % backends::kBlockTokens == 0 ? whole_blocks : extend_digest(sequence, length);
}

}  // namespace isoline::engine
