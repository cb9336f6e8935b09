#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/gemm_pipeline.h"

// The arithmetic of attention on the tensor cores, which prefill and decoding share so that they
// give the same bits. A warp takes 16 rows through one cache block. Hidden keys get a weight of
// exactly zero, so a row's bits do not depend on which other rows share its tile.
namespace isoline::backends::cuda::kernels {

inline constexpr uint32_t kKeyOctets = kCacheBlockTokens / 8;
// A thread has two rows, one in each *half* of the warp's.
using Scores = Floats4[kKeyOctets];
using KeyWeights = Words4[kCacheBlockTokens / 16];  // A fragments.

// Queries, keys and values lie in shared memory as swizzled rows, in slabs of 64 columns.
template <uint32_t kRows>
ISOLINE_DEVICE uint32_t piece_at(uint32_t row, uint32_t piece) {
  return piece / 8 * kRows * kRowBytes + swizzled(row, piece % 8);
}

// Heads are padded with zeros to kSize.
template <uint32_t kRows, uint32_t kSize, uint32_t kThreads = kMmaAttentionThreads>
ISOLINE_DEVICE void fetch_queries(const AttentionTask& task, uint32_t to) {
  constexpr uint32_t kPieces = kSize / 8;
  ISOLINE_UNROLL_BY_4
  for (uint32_t first = 0; first < kRows * kPieces; first += kThreads) {
    const uint32_t i = first + thread_index();
    const uint32_t row = i / kPieces;
    const uint32_t piece = i % kPieces;
    const bool exists = row < task.tile.rows && piece * 8 < task.args.padded_size;
    copy_async(to + piece_at<kRows>(row, piece), task.query_of(row) + piece * 16, exists ? 16 : 0);
  }
}

template <DType kType>
ISOLINE_DEVICE Words4 widen_float8(Words2 codes, bool is_e4m3) {
  const auto value = [&](uint32_t i) {
    const uint32_t code = codes[i / 4] >> (i % 4 * 8);
    return is_e4m3 ? widen(DType::kE4m3, code) : widen(DType::kE5m2, code);
  };
  return {pack<kType>(value(0), value(1)), pack<kType>(value(2), value(3)),
          pack<kType>(value(4), value(5)), pack<kType>(value(6), value(7))};
}

// Whether the cache has the very bytes that shared memory needs.
template <uint32_t kSize>
ISOLINE_DEVICE bool is_copied_as_it_is(const AttentionArgs& args) {
  return args.padded_size == kSize && !is_float8(args.cache.type);
}

// Then this calls copy(to, from, token) for a thread's share of kColumns columns of a block.
template <uint32_t kSize, uint32_t kColumns, uint32_t kThreads, typename Copy>
ISOLINE_DEVICE void for_each_piece(uint32_t to, const std::byte* rows, Copy copy) {
  constexpr uint32_t kPieces = kColumns / 8;
  const uint32_t row = thread_index() % kThreads / kPieces;
  const uint32_t piece = thread_index() % kPieces;
  const std::byte* from = rows + (row * 2 * kSize + piece * 16);
  ISOLINE_UNROLL
  for (uint32_t first = 0; first < kCacheBlockTokens; first += kThreads / kPieces) {
    copy(to + piece_at<kCacheBlockTokens>(first % 8 + row, piece) + first / 8 * 8 * kRowBytes,
         from + first * 2 * kSize, first + row);
  }
}

// kThreads threads fetch kColumns columns of a block's keys or values. Tokens that have not been
// written are read as zeros: zero times a stale NaN is not zero.
template <DType kType, uint32_t kSize, uint32_t kColumns, uint32_t kThreads>
ISOLINE_DEVICE void fetch_cache_block(const AttentionArgs& args, uint32_t to, const std::byte* rows,
                                      uint32_t written, uint32_t first_column) {
  constexpr uint32_t kPieces = kColumns / 8;
  constexpr uint32_t kRowsAtOnce = kThreads / kPieces;
  const CacheLayer& cache = args.cache;
  if (is_copied_as_it_is<kSize>(args)) {
    for_each_piece<kSize, kColumns, kThreads>(
        to, rows + 2 * first_column, [&](uint32_t at, const std::byte* from, uint32_t token) {
          // A lone warp is decoding, which reads each block once.
          kThreads == kWarpSize ? copy_async_once(at, from, token < written ? 16 : 0)
                                : copy_async(at, from, token < written ? 16 : 0);
        });
    return commit_copies();
  }
  uint32_t thread = thread_index() % kThreads;
  pin(thread);  // Else the addresses below would hold registers through the caller's loop.
  const uint32_t piece = thread % kPieces;
  const uint32_t column = first_column + piece * 8;
  const uint32_t tokens = column < args.padded_size ? written : 0;
  constexpr uint32_t kBatch = 4;  // Asked for together, to hide their latency.
  ISOLINE_NO_UNROLL
  for (uint32_t first = thread / kPieces; first < kCacheBlockTokens;
       first += kBatch * kRowsAtOnce) {
    const auto for_each_row = [&](const auto& use) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        const uint32_t row = first + i * kRowsAtOnce;
        use(i, to + piece_at<kCacheBlockTokens>(row, piece), rows + row * cache.row_bytes,
            row < tokens);
      }
    };
    if (!is_float8(cache.type)) {
      for_each_row([&](uint32_t, uint32_t at, const std::byte* row, bool exists) {
        copy_async(at, row + 2 * column, exists ? 16 : 0);
      });
      continue;
    }
    Words2 codes[kBatch];
    for_each_row([&](uint32_t i, uint32_t, const std::byte* row, bool exists) {
      codes[i] = exists ? load_as<Words2>(row + column) : Words2{};
    });
    for_each_row([&](uint32_t i, uint32_t at, const std::byte*, bool) {
      store_shared(at, widen_float8<kType>(codes[i], cache.type == DType::kE4m3));
    });
  }
  commit_copies();
}

// Goes on with the scores over kColumns columns. The queries' slabs have kQueryRows rows.
template <DType kType, uint32_t kColumns, uint32_t kQueryRows>
ISOLINE_DEVICE void score_keys(uint32_t queries, uint32_t keys, Scores& scores) {
  ISOLINE_UNROLL
  for (uint32_t piece = 0; piece < kColumns / 8; piece += 4) {
    const uint32_t slab = piece / 8 * kRowBytes;
    const Words4 first = load_a_fragment(queries + slab * kQueryRows, piece % 8);
    const Words4 second = load_a_fragment(queries + slab * kQueryRows, piece % 8 + 2);
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
      const Words4 b =
          load_b_fragments(keys + slab * kCacheBlockTokens + octet * 8 * kRowBytes, piece % 8);
      mma<kType>(scores[octet], first, b[0], b[1]);
      mma<kType>(scores[octet], second, b[2], b[3]);
    }
  }
}

template <DType kType, uint32_t kOctets>
ISOLINE_DEVICE void add_values(const KeyWeights& weights, uint32_t values, uint32_t first_octet,
                               Floats4 (&sums)[kOctets]) {
  ISOLINE_UNROLL
  for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; octet += 2) {
      const Words4 b = load_matrices_transposed(
          values + piece_at<kCacheBlockTokens>(step * 16 + lane_index() % 16,
                                               first_octet + octet + lane_index() / 16));
      mma<kType>(sums[octet], weights[step], b[0], b[1]);
      mma<kType>(sums[octet + 1], weights[step], b[2], b[3]);
    }
  }
}

template <DType kType>
ISOLINE_DEVICE void pack_weights(const Scores& weighed, KeyWeights& weights) {
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 2 * kKeyOctets; ++i) {
    weights[i / 4][i % 4] = pack<kType>(weighed[i / 2][i % 2 * 2], weighed[i / 2][i % 2 * 2 + 1]);
  }
}

// The keys that all rows of a tile see, whose blocks need no mask.
struct CommonKeys {
  ISOLINE_DEVICE explicit CommonKeys(const AttentionTask& task)
      : first(task.first_visible(task.tile.rows - 1)), last(task.last_visible(0)) {}

  ISOLINE_DEVICE bool cover(uint32_t first_key) const {
    return first_key >= first && first_key + kCacheBlockTokens - 1 <= last;
  }

  uint32_t first;
  uint32_t last;
};

struct alignas(8) VisibleKeys {
  ISOLINE_DEVICE static VisibleKeys of(const AttentionTask& task, uint32_t row) {
    const uint32_t last = task.last_visible(row);
    return {last, last - task.first_visible(row)};
  }

  uint32_t last;
  uint32_t before_last;
};

// One row's online softmax within a segment. Its weights are relative to a *base*, a score that
// follows the largest only when that is far ahead, so sums are seldom rescaled.
class OnlineSoftmax {
 public:
  // Hides the keys that the row does not see.
  ISOLINE_DEVICE static void mask(Scores& scores, uint32_t half, uint32_t first_key,
                                  VisibleKeys visible) {
    // The distance to a later key wraps around, past any window.
    const uint32_t distance = visible.last - first_key;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kKeyOctets; ++i) {
      const uint32_t key = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      if (distance - key > visible.before_last) scores[i / 2][2 * half + i % 2] = kHidden;
    }
  }

  ISOLINE_DEVICE static float largest(const Scores& scores, uint32_t half) {
    Floats2 max{scores[0][2 * half], scores[0][2 * half + 1]};
    ISOLINE_UNROLL
    for (uint32_t i = 2; i < 2 * kKeyOctets; ++i) {
      max[i % 2] = fmaxf(max[i % 2], scores[i / 2][2 * half + i % 2]);
    }
    return across_lanes(4, fmaxf(max[0], max[1]), [](float a, float b) { return fmaxf(a, b); });
  }

  ISOLINE_DEVICE bool moves_base(float max, float key_scale) const {
    return (max - base_) * key_scale > kMostAboveBase;
  }

  // Before each block. Calls rescale(factor) if the earlier blocks' sums need that.
  template <typename Rescale>
  ISOLINE_DEVICE void meet(float max, float key_scale, Rescale rescale) {
    if (!moves_base(max, key_scale)) return;
    if (base_ != kNoBase) {
      const float factor = exp_of((base_ - max) * key_scale);
      sum_ *= factor;
      rescale(factor);
    }
    base_ = max;
  }

  // Turns the scores into weights, and gives the sum of this lane's, which `add` then takes.
  template <DType kType>
  ISOLINE_DEVICE float weigh(Scores& scores, uint32_t half, float key_scale) const {
    const float slope = key_scale * 0x1.715476p0F;
    const float offset = -base_ * slope;
    Floats2 sums;
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
      const float even = power_of_two<kType>(fmaf(scores[octet][2 * half], slope, offset));
      const float odd = power_of_two<kType>(fmaf(scores[octet][2 * half + 1], slope, offset));
      sums = octet == 0 ? Floats2{even, odd} : Floats2{sums[0] + even, sums[1] + odd};
      scores[octet][2 * half] = even;
      scores[octet][2 * half + 1] = odd;
    }
    return sums[0] + sums[1];
  }
  ISOLINE_DEVICE void add(float sum) { sum_ += sum; }

  ISOLINE_DEVICE Softmax of_segment(float key_scale) const {
    return {base_ * key_scale, sum_of_lanes(4, sum_)};
  }

  static constexpr float kHidden = -0x1p100F;

 private:
  static constexpr float kNoBase = -0x1p60F;
  static constexpr float kMostAboveBase = 5;  // Float16 has room for weights up to exp(11).

  // Minimax polynomials, off by a thirtieth of the weights' own rounding or less. Zero below
  // 2^-126.
  template <DType kType>
  ISOLINE_DEVICE static float power_of_two(float x) {
    constexpr float kShifter = 0x1.8p23F + 127;
    const float power = x + kShifter;
    const float r = x - (power - kShifter);
    const float series =
        kType == DType::kBf16
            ? fmaf(fmaf(0.055008933F, r, 0.24221095F), r, 0.6932829F)
            : fmaf(fmaf(fmaf(0.009582854F, r, 0.055906426F), r, 0.24024099F), r, 0.6931242F);
    return fmaf(series, r, 1) * float_of(bits_of(fmaxf(power, 0x1.8p23F)) << 23U);
  }

  float base_ = kNoBase;
  float sum_ = 0;  // This lane's part.
};

}  // namespace isoline::backends::cuda::kernels
