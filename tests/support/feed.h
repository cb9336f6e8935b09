#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/interface/backend.h"
#include "base/arithmetic.h"
#include "support/numbers.h"

namespace isoline::test {

// Never token 0, which may be poisoned.
inline std::vector<TokenId> random_tokens(size_t count, size_t vocabulary, uint64_t seed = 0) {
  Numbers numbers(seed);
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(1 + numbers.below(vocabulary - 1));
  return tokens;
}

constexpr size_t blocks_for(size_t tokens) { return ceil_div(tokens, backends::kBlockTokens); }

// The logits of every token of a sequence that runs alone, `chunk` tokens to a step, in the first
// blocks of the cache. Its recurrent state takes the next ones.
inline Matrix logits_of(backends::Backend& backend, std::span<const TokenId> tokens, size_t chunk,
                        size_t state_blocks = 0, const backends::LoadedAdapter* adapter = nullptr) {
  std::vector<backends::BlockId> blocks(blocks_for(tokens.size()) + state_blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  Matrix logits;
  for (size_t first = 0; first < tokens.size(); first += chunk) {
    const size_t length = std::min(chunk, tokens.size() - first);
    backends::Step step;
    step.add(tokens.subspan(first, length), first, blocks, length, adapter).state =
        std::span(blocks).last(state_blocks);
    const MatrixView rows = backend.run(step, {});
    for (size_t row = 0; row < rows.rows; ++row) logits.append(rows.row(row));
  }
  return logits;
}

}  // namespace isoline::test
