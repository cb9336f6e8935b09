#pragma once

#include <array>
#include <memory>

#include "backends/cpu/head_source.h"

namespace isoline::backends::cpu {

inline constexpr size_t kSegmentBlocks = PrefetchStreams::kWays;
inline constexpr size_t kSegmentKeys = kSegmentBlocks * kBlockTokens;
inline constexpr size_t kScorePadding = 16;  // Keeps rows out of one cache set.
inline constexpr size_t kScoreStride = kSegmentKeys + kScorePadding;

// Those keys of a segment that a task may see, from the start of a block, and where they are.
struct Segment {
  struct Block {
    const std::byte* keys;
    const std::byte* values;
    const uint64_t* broken;
  };

  // The block after the `i`th, where `next` follows this segment.
  const Block& after(size_t i, const Segment& next) const {
    return i + 1 < count ? blocks[i + 1] : next.blocks[0];
  }

  size_t kv_head;
  Range keys;
  size_t count;
  std::array<Block, kSegmentBlocks> blocks;
};

// The same consecutive heads of consecutive tokens. Each pair of token and head is a row.
struct HeadRows {
  size_t count() const { return tokens.count * heads.count; }
  size_t token_of(size_t row) const { return tokens.first + row / heads.count; }
  size_t head_of(size_t row) const { return heads.first + row % heads.count; }

  Range tokens;  // Among the step's.
  Range heads;
};

struct AttentionInputs {
  HeadSource queries;
  HeadSource keys;
  HeadSource values;
  float scale;  // Of the queries.
  const graph::KvCache& cache;
  size_t most_rows;  // Of queries at once.
};

// The parts of attention that depend on how the cache holds keys and values. A thread keeps the
// queries that it loads until it loads others.
class CacheAttention {
 public:
  CacheAttention() = default;
  CacheAttention(const CacheAttention&) = delete;
  CacheAttention& operator=(const CacheAttention&) = delete;
  virtual ~CacheAttention() = default;

  // Scores are to be padded with minus infinity to a multiple of this.
  virtual size_t score_unit() const = 0;

  // Writes one head's keys and values into a block, from `slot` on.
  virtual void write(HeadRows rows, const PagedKvCache::Head& block, size_t slot,
                     size_t thread) const = 0;
  virtual void load_queries(HeadRows rows, size_t thread) const = 0;
  // Both prefetch from `next`. Rows of scores are kScoreStride apart, and may be overwritten.
  virtual void score(const Segment& segment, const Segment& next, size_t rows, float* scores,
                     size_t thread) const = 0;
  virtual void weigh_values(const Segment& segment, const Segment& next, size_t rows, float* scores,
                            Partial out, size_t thread) const = 0;
  // Writes one row's result from its weighted values, which it may overwrite, and their weight.
  virtual void finish(float* values, float weight, size_t kv_head, Destination out) const = 0;
};

// Both add what they need of a thread's scratch to `layout`.
std::unique_ptr<CacheAttention> make_float_attention(const AttentionInputs& inputs,
                                                     const Resources& resources,
                                                     ScratchLayout& layout);
std::unique_ptr<CacheAttention> make_int8_attention(const AttentionInputs& inputs,
                                                    const Resources& resources,
                                                    ScratchLayout& layout);

}  // namespace isoline::backends::cpu
