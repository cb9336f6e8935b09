#pragma once

#include <algorithm>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/gemm_args.h"

// The copies that feed attention on the tensor cores.
namespace isoline::backends::cuda::kernels {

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

// Four codes of the cache, exactly. Each starts in the high byte of its half.
template <DType kType, DType kCache>
ISOLINE_DEVICE Words2 widen_float8(uint32_t codes) {
  Words2 pairs{permute_bytes(codes, 0, 0x1404), permute_bytes(codes, 0, 0x3424)};
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 2; ++i) {
    const uint32_t pair = pairs[i];
    if constexpr (kCache == DType::kE4m3) {
      // Only the NaN's size carries into the top bit, which then fills the exponent.
      const uint32_t sizes = pair & 0x7F00'7F00U;
      const uint32_t nans = (sizes + 0x0100'0100U) & 0x8000'8000U;
      pairs[i] =
          kType == DType::kF16
              ? multiply_f16_pairs((pair ^ sizes) | (sizes | nans) >> 1U, 0x5C00'5C00U)  // 2^8
              : multiply_bf16_pairs((pair ^ sizes) | (sizes >> 4U) | (nans >> 4U) * 15,
                                    0x7B80'7B80U);  // 2^120
    } else if constexpr (kType == DType::kBf16) {
      pairs[i] = pack_bf16(widen(DType::kF16, pair), widen(DType::kF16, pair >> 16U));
    }
  }
  return pairs;
}

// kThreads threads fetch and widen kColumns columns of a block's FP8 keys or values.
template <DType kType, DType kCache, uint32_t kColumns, uint32_t kThreads>
ISOLINE_DEVICE void widen_cache_block(const AttentionArgs& args, uint32_t to, const std::byte* rows,
                                      uint32_t written, uint32_t first_column, uint32_t thread) {
  constexpr uint32_t kPieces = kColumns / 16;
  constexpr uint32_t kRowsAtOnce = kThreads / kPieces;
  // So many are asked for together, to hide their latency.
  constexpr uint32_t kBatch =
      std::min(kCacheBlockTokens / kRowsAtOnce, kThreads == kWarpSize ? 8U : 4U);
  const uint32_t column = first_column + thread % kPieces * 16;
  const uint32_t tokens = column < args.padded_size ? written : 0;
  ISOLINE_NO_UNROLL
  for (uint32_t first = thread / kPieces; first < kCacheBlockTokens;
       first += kBatch * kRowsAtOnce) {
    Words4 codes[kBatch] = {};
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t row = first + i * kRowsAtOnce;
      if (row < tokens) codes[i] = load_as<Words4>(rows + (row * args.cache.row_bytes + column));
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kBatch; ++i) {
      const Words2 low = widen_float8<kType, kCache>(codes[i / 2][i % 2 * 2]);
      const Words2 high = widen_float8<kType, kCache>(codes[i / 2][i % 2 * 2 + 1]);
      store_shared(to + piece_at<kCacheBlockTokens>(first + i / 2 * kRowsAtOnce,
                                                    thread % kPieces * 2 + i % 2),
                   Words4{low[0], low[1], high[0], high[1]});
    }
  }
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
    const auto copy_all = [&](uint32_t count) {
      for_each_piece<kSize, kColumns, kThreads>(
          to, rows + 2 * first_column, [&](uint32_t at, const std::byte* from, uint32_t token) {
            // A lone warp is decoding, which reads each block once.
            kThreads == kWarpSize ? copy_async_once(at, from, token < count ? 16 : 0)
                                  : copy_async(at, from, token < count ? 16 : 0);
          });
    };
    // A constant count is cheaper, and in decoding short code is.
    kThreads > kWarpSize&& written >= kCacheBlockTokens ? copy_all(kNoIndex) : copy_all(written);
    return commit_copies();
  }
  uint32_t thread = thread_index() % kThreads;
  pin(thread);  // Else the addresses below would hold registers through the caller's loop.
  if (cache.type == DType::kE4m3) {
    widen_cache_block<kType, DType::kE4m3, kColumns, kThreads>(args, to, rows, written,
                                                               first_column, thread);
  } else if (cache.type == DType::kE5m2) {
    widen_cache_block<kType, DType::kE5m2, kColumns, kThreads>(args, to, rows, written,
                                                               first_column, thread);
  } else {
    const uint32_t column = first_column + thread % kPieces * 8;
    const uint32_t tokens = column < args.padded_size ? written : 0;
    ISOLINE_NO_UNROLL
    for (uint32_t row = thread / kPieces; row < kCacheBlockTokens; row += kRowsAtOnce) {
      copy_async(to + piece_at<kCacheBlockTokens>(row, thread % kPieces),
                 rows + (row * cache.row_bytes + 2 * column), row < tokens ? 16 : 0);
    }
  }
  commit_copies();
}

}  // namespace isoline::backends::cuda::kernels
