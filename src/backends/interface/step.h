#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/range.h"
#include "base/token.h"

namespace isoline::backends {

// The cache is handed out in blocks, each holding this many tokens of one sequence in every layer
// of one cache group. A recurrent state takes a fixed number of the same blocks, so there is one
// budget.
inline constexpr size_t kBlockTokens = 64;
using BlockId = uint32_t;
inline constexpr BlockId kNoBlock = UINT32_MAX;

// An adapter, in the form in which one backend runs it.
class LoadedAdapter {
 public:
  LoadedAdapter() = default;
  LoadedAdapter(const LoadedAdapter&) = delete;
  LoadedAdapter& operator=(const LoadedAdapter&) = delete;
  virtual ~LoadedAdapter() = default;
};

// Asks for a copy of the recurrent state, as it is once the sequence has this length.
struct Snapshot {
  size_t length;
  std::vector<BlockId> blocks;
};

// Consecutive tokens of one sequence. All its earlier tokens are in the cache already.
struct Chunk {
  size_t first_position = 0;
  size_t length = 0;
  // For each kBlockTokens positions, a block of each cache group. One that is outside its group's
  // window may be kNoBlock.
  std::span<const BlockId> block_table;
  const LoadedAdapter* adapter = nullptr;  // Adjacent chunks with one adapter run faster.
  // The recurrent state after exactly the earlier tokens. At position 0 it may hold anything.
  std::span<const BlockId> state;
  std::span<const Snapshot> snapshots;  // By length, each within the chunk or at its end.

  size_t end() const { return first_position + length; }
  BlockId block_at(size_t position, size_t group, size_t groups) const {
    return block_table[position / kBlockTokens * groups + group];
  }
};

struct BlockCopy {
  BlockId from;
  BlockId to;
};

// A token of a step that is still being sampled when the step is submitted.
struct PendingToken {
  size_t row;
  size_t sample;  // Its place in the latest call of Runner::sample.
};

// All that a backend is told about one forward pass.
struct Step {
  std::vector<TokenId> tokens;  // The first chunk's tokens, then the second's, and so on.
  std::vector<Chunk> chunks;
  std::vector<size_t> outputs;    // Ascending indices into `tokens` whose logits are wanted.
  std::vector<BlockCopy> copies;  // Made in order, before anything else.
  // Features and coordinates are by token, or empty. A token may lack features; see graph::Input.
  std::vector<const float*> features;
  std::vector<std::array<size_t, 3>> coordinates;  // Time, row and column, for rotary encoding.
  // By token, or empty: how many of the chunk's next tokens belong to the same image.
  std::vector<uint32_t> image_rests;
  std::optional<size_t> bucket;  // For a check: the one of Backend::buckets() that must run it.

  std::vector<PendingToken> pending;               // Only a Runner takes these.
  std::vector<std::shared_ptr<const void>> owned;  // What the pointers and spans above lead to.

  const float* features_of(size_t row) const { return features.empty() ? nullptr : features[row]; }
  size_t rest_of_image(size_t row) const { return image_rests.empty() ? 0 : image_rests[row]; }
  size_t coordinate(size_t row, size_t axis, size_t position) const {
    return coordinates.empty() ? position : coordinates[row][axis];
  }

  // Adds a chunk, and asks for the logits of its last `wanted` tokens.
  Chunk& add(std::span<const TokenId> chunk, size_t first_position, std::span<const BlockId> blocks,
             size_t wanted, const LoadedAdapter* adapter = nullptr);
  void clear();
  // Copies the chunks' block tables, states and snapshots, which may then change while it runs.
  void own_arrays();
  // Becomes these rows of another step. Its parts, run in order, do what the whole does, unless it
  // has `image_rests`.
  void assign_part(const Step& whole, Range rows);
};

// Calls visit(row, chunk, position) for each token of the step.
template <typename Visit>
void for_each_token(const Step& step, const Visit& visit) {
  size_t row = 0;
  for (const Chunk& chunk : step.chunks) {
    for (size_t i = 0; i < chunk.length; ++i) visit(row++, chunk, chunk.first_position + i);
  }
}

}  // namespace isoline::backends
