#pragma once

#include <cstddef>
#include <cstdint>

#include "base/activation_fn.h"
#include "base/dtype.h"

// What the host passes to the kernels. Every pointer here is to the GPU's memory.
namespace isoline::backends::cuda {

inline constexpr uint32_t kCacheBlockTokens = 64;
inline constexpr uint32_t kSegmentKeys = 4 * kCacheBlockTokens;  // As on the CPU.
inline constexpr uint32_t kMaxHeadSize = 576;
inline constexpr uint32_t kMaxMmaHeadSize = 256;
inline constexpr uint32_t kMaxTilings = 2;   // Layers that cut a step into other tiles.
inline constexpr uint32_t kColumnUnit = 16;  // Rows, heads and vectors are padded to a multiple.
inline constexpr uint32_t kNoIndex = UINT32_MAX;

// A matrix with a row for each token.
struct Rows {
  std::byte* data = nullptr;
  uint32_t stride = 0;  // In bytes.
  DType type = DType::kF32;
  bool rounds_to_bf16 = false;  // While it stores floats.
};

struct TokenInfo {
  int32_t token;  // If negative, ~token is the place of a sample that holds it.
  uint32_t has_features;
  uint32_t coordinates[3];
  uint32_t rest_of_image;
};

// A short chunk's attention has a kernel of its own, if it is on the tensor cores.
enum class TileKind : uint8_t { kGeneral, kDecode };
inline constexpr uint32_t kTileLists = 2 * kMaxTilings;
constexpr uint32_t tile_list(uint32_t tiling, TileKind kind) {
  return 2 * tiling + static_cast<uint32_t>(kind);
}

// Consecutive rows of one chunk's attention. A row is a token and one of a key head's query heads.
struct QueryTile {
  uint32_t chunk_token;  // The chunk's first, in the step.
  uint32_t chunk_position;
  uint32_t last_position;  // Of the chunk.
  uint32_t block_table;    // Where the chunk's starts.
  uint32_t first_row;
  uint32_t rows;
  // In split decoding, each segment has a tile of its own, and leaves its rows among the partials.
  uint32_t segment = kNoIndex;
  uint32_t first_partial = 0;  // Of segment 0.
  uint32_t split = 0;          // Shared by the segments of the same rows; numbers their counter.
};

// A point in a chunk at which its recurrent state is written out: to a snapshot, or at the end to
// its own blocks.
struct StateStop {
  uint32_t length;
  uint32_t block_table;
};

struct ChunkInfo {
  uint32_t first_token;
  uint32_t starts_empty;
  uint32_t first_stop;
  uint32_t stops;
};

// What an adapter does to one node. Any part may be absent.
struct Delta {
  Rows down;  // A row for each direction, or in an embedding for each token.
  Rows up;    // A row for each direction.
  uint32_t rank = 0;
  float scale = 0;
  // The CPU takes BF16 in pairs, and the odd element first.
  uint32_t down_odd_first = 0;
  uint32_t up_odd_first = 0;
  const float* gains =
      nullptr;  // By channel. A norm's take the place of its own, as any bias does.
  const float* bias = nullptr;
  Rows table;  // In place of an embedding's.
};

// Consecutive rows with one adapter, or none, that share one reading of its weights.
struct LoraSpan {
  uint32_t first;
  uint32_t count;
  const Delta* adapter;
};
// The most rows of one. In a small step they are few, so that more SMs take part.
inline constexpr uint32_t kLoraRows = 8;
inline constexpr uint32_t kFewLoraRows = 2;
constexpr uint32_t lora_rows_for(size_t rows) { return rows <= 64 ? kFewLoraRows : kLoraRows; }

// A step's tokens, or its outputs.
struct StepRows {
  uint32_t count;
  uint32_t span_count;
  // For each row, its adapter's Deltas by node, or null. Null if the step has no adapter.
  const Delta* const* adapters;
  const LoraSpan* spans;
};

// The start of the buffer that describes a step. Kernels read all sizes from it, so one CUDA graph
// serves every step of a bucket. The arrays follow at these offsets.
struct StepHeader {
  StepRows tokens;
  StepRows outputs;
  float* reduced;  // Room for what LoRA shrinks the inputs to.
  uint32_t rank;   // The largest among the step's adapters.
  uint32_t chunks;
  uint32_t tiles[kTileLists];
  uint32_t tokens_at;             // TokenInfo
  uint32_t outputs_at;            // uint32_t
  uint32_t tiles_at[kTileLists];  // QueryTile
  uint32_t chunks_at;             // ChunkInfo
  uint32_t stops_at;              // StateStop
  uint32_t block_tables_at;
  // For each token and cache group: its block times kCacheBlockTokens, plus its place there.
  uint32_t slots_at;
};

// out = fn(min(a, clamp)) * factor, then joined with any b, and then held within any bounds.
struct ElementwiseArgs {
  enum class Join : uint8_t { kMultiply, kAdd, kReplace };

  const StepHeader* step;
  const StepRows* rows;
  uint32_t width;
  Rows a;
  Rows b;
  Rows out;
  const uint32_t* columns = nullptr;  // Where to read `a`; kNoIndex gives a zero.
  ActivationFn fn = ActivationFn::kIdentity;
  float clamp = __builtin_inff();
  float factor = 1;
  float b_offset = -0.0F;
  const float* bounds = nullptr;
  uint32_t positions_per_row = 0;  // If set, `a` is a table that is read at each token's position.
  uint32_t last_row = 0;
  Join join = Join::kMultiply;
  bool selects_outputs = false;  // `a` is read at the step's outputs.
  bool needs_features = false;   // Only tokens that have features are joined with b.
};
inline constexpr uint32_t kElementwiseThreads = 256;

// See graph::HeadLinear.
struct HeadLinearArgs {
  const StepRows* rows;
  Rows x;
  Rows weights;  // A row for each head and input.
  Rows out;
  uint32_t width;  // Of the result.
  uint32_t head_size;
  uint32_t output_size;
  uint32_t first_multiplied;
  uint32_t multiplied;
  uint32_t first_copied;
  uint32_t copied;
};
inline constexpr uint32_t kHeadLinearRows = 8;

struct NormArgs {
  const StepRows* rows;
  uint32_t node;
  uint32_t size;
  uint32_t spans;  // Of that size, in a row.
  float epsilon;
  const float* gains;
  const float* biases;  // Null for an RMS norm.
  bool sums_in_order;   // The CPU's, which is one long chain.
  Rows x;
  Rows out;
};
inline constexpr uint32_t kNormThreads = 512;
// Shared memory has a sum, and then so many of its terms, padded to whole batches.
inline constexpr uint32_t kMostNormTerms = 8192;
inline constexpr uint32_t kNormBatchTerms = 512;
constexpr uint32_t norm_shared_bytes(uint32_t size) {
  const uint32_t terms = size < kMostNormTerms ? size : kMostNormTerms;
  return 16 + 4 * ((terms + kNormBatchTerms - 1) / kNormBatchTerms * kNormBatchTerms);
}
// Several short spans, such as a row's heads, get half a warp each. Any other gets a block.
constexpr bool has_short_spans(const NormArgs& norm) { return norm.spans > 1 && norm.size <= 256; }

// Writes each token's cosines, and then its sines.
struct AnglesArgs {
  const StepHeader* step;
  const float* frequencies;
  const uint32_t* axes;
  uint32_t count;
  float amplitude;
  float* out;
};

// One layer's part of the paged KV cache: by block, head, keys or values, and token.
struct CacheLayer {
  std::byte* data;
  size_t block_bytes;
  uint32_t row_bytes;
  DType type;
  uint32_t group;  // Its cache group, of so many.
  uint32_t groups;
  uint32_t values_at;  // In rows from a head's keys. Zero if they are the same.
};

// Takes the heads of queries, keys and values through a norm, a rotation and a scale.
struct HeadsArgs {
  struct Part {
    uint32_t heads = 0;
    Rows x;
    const float* gains = nullptr;
    uint32_t norm_node = 0;
    float epsilon = 0;
    const float* angles = nullptr;
    uint32_t frequencies = 0;
    uint32_t distance = 1;          // Within a pair.
    uint32_t inverse_distance = 0;  // Times 2^20 and rounded up, which spares a division.
    const float* scales = nullptr;  // By head.
  };

  const StepHeader* step;
  uint32_t head_size;
  uint32_t padded_size;
  Part parts[3];
  Rows queries;
  CacheLayer cache;
};
inline constexpr uint32_t kHeadsPerBlock = 8;

struct AttentionArgs {
  const StepHeader* step;
  Rows queries;  // Scaled, and with padded heads.
  CacheLayer cache;
  uint32_t head_size;
  uint32_t padded_size;
  uint32_t kv_heads;
  uint32_t group;          // Query heads for each key head.
  uint64_t inverse_group;  // Times 2^32 and rounded up, which spares a division.
  uint32_t window;         // Below 2^31.
  uint32_t ahead;          // How many later keys a token sees. Likewise.
  bool sees_whole_images;
  uint32_t tile_list;
  const float* sinks;  // By query head, or null.
  const float* key_scales;
  const float* value_scales;
  float* partials;            // By row and key head: padded_size sums, and then their softmax.
  uint32_t* finished_blocks;  // By split and key head. Zeros between launches.
  Rows out;
  // In decoding each block prepares the heads that it needs, which spares a launch.
  bool prepares_heads = false;
  HeadsArgs heads;
};
inline constexpr uint32_t kPartialExtraFloats = 4;
inline constexpr uint32_t kPrefillTileRows = 128;
inline constexpr uint32_t kMmaAttentionRows = 64;  // A block's half of those, without wgmma.
inline constexpr uint32_t kMmaAttentionThreads = 128;
inline constexpr uint32_t kAttentionStashBytes = 64;  // For each thread, in prefill.
inline constexpr uint32_t kDecodeAttentionRows = 16;
inline constexpr uint32_t kDecodeAttentionFixedBytes = 8192 + 1280;
inline constexpr uint32_t kFmaAttentionRows = 8;
inline constexpr uint32_t kFmaAttentionThreads = kSegmentKeys;
inline constexpr uint32_t kFmaAttentionSharedBytes =
    kFmaAttentionRows * (kMaxHeadSize + 2 * kSegmentKeys + 2) * 4;

// A block has registers for this many columns of the result. Wider heads take several blocks.
constexpr uint32_t value_columns_of(uint32_t head_size) {
  return head_size < 128 ? head_size : 128;
}
constexpr uint32_t mma_attention_shared_bytes(uint32_t head_size) {
  return 2 * (kMmaAttentionRows * head_size +
              kCacheBlockTokens * (head_size + value_columns_of(head_size))) +
         kAttentionStashBytes * kMmaAttentionThreads;
}
inline constexpr uint32_t kWgmmaAttentionThreads = 3 * kMmaAttentionThreads;
constexpr uint32_t wgmma_attention_stages(uint32_t head_size) { return head_size > 128 ? 3 : 4; }
constexpr uint32_t wgmma_attention_shared_bytes(uint32_t head_size) {
  const uint32_t stage = 2 * kCacheBlockTokens * (head_size + value_columns_of(head_size)) + 16;
  return kPrefillTileRows * 2 * (head_size + kAttentionStashBytes) +
         wgmma_attention_stages(head_size) * stage;
}
constexpr uint32_t decode_attention_shared_bytes(uint32_t head_size) {
  return 2 * kSegmentKeys * value_columns_of(head_size) + kDecodeAttentionFixedBytes;
}
constexpr uint32_t fma_blocks_per_head(uint32_t head_size) {
  return (head_size + kFmaAttentionThreads - 1) / kFmaAttentionThreads;
}

// See StateLayout. A piece lies as strips of 32 columns.
struct StatePiece {
  uint32_t block;
  uint32_t offset;
  uint32_t first_column;
  uint32_t columns;
};

struct StateArgs {
  const StepHeader* step;
  std::byte* cache;
  size_t block_bytes;
  const StatePiece* pieces;  // By head.
  uint32_t pieces_per_head;
};

struct ConvolutionArgs {
  StateArgs state;
  uint32_t channels;
  uint32_t length;
  const float* taps;  // By tap, and then by channel.
  Rows x;
  Rows out;
};
inline constexpr uint32_t kStateThreads = 256;
inline constexpr uint32_t kConvolutionTokens = 32;  // At a time. No convolution has more taps.

// See graph::Slice.
struct SlicedRows {
  Rows rows;
  uint32_t period;
  uint32_t first;
  uint32_t count;
};

struct GatedDeltaArgs {
  StateArgs state;
  SlicedRows queries;
  SlicedRows keys;
  SlicedRows values;
  SlicedRows strengths;
  SlicedRows steps;
  uint32_t key_size;
  uint32_t value_size;
  uint32_t columns;  // Of a block, in whole warps.
  uint32_t group;    // Value heads for each key head.
  float epsilon;
  float query_gain;
  float key_gain;
  const float* rates;
  const float* step_biases;
  Rows out;
};
inline constexpr uint32_t kMaxDeltaKeySize = 128;  // A thread holds a column of the state.
inline constexpr uint32_t kDeltaTokens = 16;       // At a time.

constexpr uint32_t gated_delta_shared_bytes(uint32_t key_size, uint32_t columns) {
  return 2 * 4 * kDeltaTokens * (2 * key_size + 2 + columns);
}

// One rank's columns of every period, or its tokens.
struct Share {
  uint32_t first;
  uint32_t count;
  uint32_t columns_before;  // That the earlier ranks send of a row.
};

// Puts the ranks' messages, which lie one after another, side by side.
struct GatherArgs {
  const StepHeader* step;
  const StepRows* rows;
  const Share* shares;
  uint32_t period;
  uint32_t width;
  bool by_token;
  const std::byte* messages;
  DType type;
  Rows out;
};

inline constexpr uint32_t kMaxDeviceLogprobs = 20;

// A SampleSpec, with its arrays in the request's buffer.
struct SampleRow {
  uint32_t row;
  uint32_t draws;  // Else the token is `given`.
  int32_t given;
  uint32_t edits_at;
  uint32_t edits;
  uint32_t mask_at;  // Or kNoIndex.
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  uint32_t is_greedy;
  float inverse_temperature;
  uint32_t top_k;  // 0 for all.
  float min_p;
  uint32_t logprobs;  // Or kNoIndex.
  double top_p;
  double uniform;
};

struct ScoredToken {
  int32_t token;
  float logit;
};

struct SampleOut {
  uint32_t is_finite;
  int32_t token;
  float logit;
  uint32_t rank;
  float max;
  double total;  // Of exp(logit - max).
  ScoredToken top[kMaxDeviceLogprobs];
};

struct SampleArgs {
  const SampleRow* rows;  // The start of the request's buffer.
  Rows logits;
  uint32_t vocabulary_size;
  Rows adjusted;  // Working memory.
  SampleOut* out;
  int32_t* tokens;  // For the next step's embedding.
};
inline constexpr uint32_t kSamplePart = 512;  // As on the CPU.
inline constexpr uint32_t kSampleFixedSharedBytes = 4096;
inline constexpr uint32_t kCandidatesPerThread = 8;  // That the rest of shared memory can list.

// One tensor-core instruction for each block, on fragments in the order of the lanes.
struct MmaProbeArgs {
  const std::byte* a;
  const std::byte* b;
  std::byte* c;
  DType type;
};

// For measuring the GPU: reads memory, or multiplies in registers.
struct RateProbeArgs {
  std::byte* data;
  size_t bytes;
  uint32_t rounds;
};
inline constexpr uint32_t kRateProbeThreads = 256;
inline constexpr uint32_t kRateProbeChains = 8;
inline constexpr uint32_t kWgmmaProbeBytes = 8192;  // Of shared memory.

}  // namespace isoline::backends::cuda
