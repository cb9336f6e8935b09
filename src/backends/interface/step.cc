#include "backends/interface/step.h"

namespace isoline::backends {

Chunk& Step::add(std::span<const TokenId> chunk, size_t first_position,
                 std::span<const BlockId> blocks, size_t wanted, const LoadedAdapter* adapter) {
  tokens.insert(tokens.end(), chunk.begin(), chunk.end());
  chunks.push_back({first_position, chunk.size(), blocks, adapter});
  for (size_t row = tokens.size() - wanted; row < tokens.size(); ++row) outputs.push_back(row);
  return chunks.back();
}

void Step::clear() {
  tokens.clear();
  chunks.clear();
  outputs.clear();
  copies.clear();
  features.clear();
  coordinates.clear();
}

}  // namespace isoline::backends
