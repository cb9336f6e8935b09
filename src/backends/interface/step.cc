#include "backends/interface/step.h"

#include <algorithm>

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
  image_rests.clear();
  bucket.reset();
  pending.clear();
  owned.clear();
}

void Step::own_arrays() {
  const auto own = [&]<typename T>(std::span<const T> Chunk::* member) {
    const auto all = std::make_shared<std::vector<T>>();
    for (const Chunk& chunk : chunks) {
      all->insert(all->end(), (chunk.*member).begin(), (chunk.*member).end());
    }
    std::span<const T> rest = *all;
    for (Chunk& chunk : chunks) {
      chunk.*member = rest.first((chunk.*member).size());
      rest = rest.subspan((chunk.*member).size());
    }
    owned.push_back(all);
  };
  own(&Chunk::block_table);
  own(&Chunk::state);
  own(&Chunk::snapshots);
}

void Step::assign_part(const Step& whole, Range rows) {
  const auto copy_rows = [&](const auto& from, auto& to) {
    if (!from.empty()) to.assign(from.data() + rows.first, from.data() + rows.end());
  };
  clear();
  bucket = whole.bucket;
  copy_rows(whole.tokens, tokens);
  copy_rows(whole.features, features);
  copy_rows(whole.coordinates, coordinates);
  copy_rows(whole.image_rests, image_rests);
  if (rows.first == 0) copies = whole.copies;
  for (const size_t row : whole.outputs) {
    if (rows.contains(row)) outputs.push_back(row - rows.first);
  }

  size_t row = 0;
  for (Chunk chunk : whole.chunks) {
    const size_t skipped = std::max(row, rows.first) - row;
    const size_t end = std::clamp(rows.end(), row, row + chunk.length) - row;
    row += chunk.length;
    if (skipped >= end) continue;
    const auto after = [&](size_t done) {
      return std::ranges::upper_bound(chunk.snapshots, chunk.first_position + done, {},
                                      &Snapshot::length);
    };
    chunk.snapshots = {after(skipped), after(end)};
    chunk.first_position += skipped;
    chunk.length = end - skipped;
    chunks.push_back(chunk);
  }
}

}  // namespace isoline::backends
