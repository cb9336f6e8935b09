#pragma once

#include <span>

#include "engine/scheduling/sequence.h"

// What caches know a sequence's prefixes by.
namespace isoline::engine {

// Only one engine may compare these, since each has its own stand-ins for encoder inputs.
std::span<const TokenId> cache_tokens_of(Sequence& sequence);
// Those of one block, up to `end`.
std::span<const TokenId> tokens_of_block(Sequence& sequence, size_t block, size_t end);

// Identifies a sequence's first tokens, with their images and its namespace, alike in any process.
Digest prefix_digest(Sequence& sequence, size_t length);
// The same, for all that comes before a block. The sequence remembers it.
const Digest& digest_before(Sequence& sequence, size_t block);

// The block that a prefix ends in.
inline size_t last_block(size_t length) { return (length - 1) / backends::kBlockTokens; }

}  // namespace isoline::engine
