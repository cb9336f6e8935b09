#pragma once

#include "backends/cuda/kernels/attention_prefill.h"
#include "backends/cuda/kernels/stage_ring.h"
#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

// Hopper's attention for many rows. The last warpgroup fetches cache blocks into a ring, and each
// of the others has 64 rows. The softmax, which has no exact instruction to use, is what bounds it.
template <DType kType, uint32_t kSize>
class WgmmaAttention {
 public:
  ISOLINE_DEVICE explicit WgmmaAttention(const AttentionArgs& args) : args_(args) {}

  ISOLINE_DEVICE void run() {
    constexpr uint32_t kParts = kSize / kColumns;
    // An FP8 cache is widened by plain stores, which only a warp's own arrival covers.
    ring_.init(kWarpgroupSize + kWarpgroupSize / kWarpSize, kConsumers / kWarpSize);
    barrier();
    if (warpgroup_ < kConsumers / kWarpgroupSize) {
      take_registers<232>();
      return for_each_task(args_, kParts, [&](const AttentionTask& task) { attend(task); });
    }
    give_up_registers<40>();
    for_each_task(args_, kParts, [&](const AttentionTask& task) { fetch(task); });
    wait_for_copies<0>();
  }

 private:
  static constexpr uint32_t kConsumers = kWgmmaAttentionThreads - kWarpgroupSize;
  static constexpr uint32_t kColumns = value_columns_of(kSize);
  static constexpr uint32_t kStages = wgmma_attention_stages(kSize);
  // The queries come first. A stage has a block's keys, and then its values.
  static constexpr uint32_t kStagesAt = 2 * kPrefillTileRows * kSize;
  static constexpr uint32_t kValuesAt = kSize / 64 * kSlabBytes;
  static constexpr uint32_t kStageBytes = kValuesAt + kColumns / 64 * kSlabBytes;
  static constexpr uint32_t kStashAt = kStagesAt + kStages * kStageBytes;
  static constexpr uint32_t kMbarriersAt = kStashAt + kAttentionStashBytes * kConsumers;
  static_assert(kMbarriersAt + 16 * kStages == wgmma_attention_shared_bytes(kSize));

  using Rows = PrefillRows<kType, kSize, kConsumers, kStashAt>;

  ISOLINE_DEVICE void fetch(const AttentionTask& task) {
    ISOLINE_NO_UNROLL
    for (uint32_t first = task.first_key; first < task.end_key; first += kCacheBlockTokens) {
      const std::byte* block = task.key_at(first);
      const uint32_t written = task.end_key - first;
      ring_.fill([&](uint32_t stage, uint32_t filled) {
        const uint32_t to = kStagesAt + stage * kStageBytes;
        fetch_cache_block<kType, kSize, kSize, kWarpgroupSize>(args_, to, block, written, 0);
        fetch_cache_block<kType, kSize, kColumns, kWarpgroupSize>(
            args_, to + kValuesAt, block + task.values_offset(), written, Rows::first_column());
        arrive_after_copies(filled);
        arrive(filled);
      });
    }
  }

  ISOLINE_DEVICE uint32_t take_stage() {
    const uint32_t stage = ring_.take();
    fence_async_proxy();
    return kStagesAt + stage * kStageBytes;
  }

  ISOLINE_DEVICE void score(Scores& scores) const {
    // Were they constant, the descriptors of the widest heads would take too many registers.
    const uint32_t warpgroup = kSize > 128 ? warpgroup_index() : warpgroup_;
    const uint64_t queries = descriptor_of(warpgroup * 64 * kRowBytes);
    ISOLINE_UNROLL
    for (uint32_t step = 0; step < kSize / 16; ++step) {
      wgmma<kType>(scores,
                   advanced(queries, step / 4 * kPrefillTileRows * kRowBytes + step % 4 * 32),
                   advanced(descriptor_of(stage_), step / 4 * kSlabBytes + step % 4 * 32));
    }
  }

  // Adds a block's values, and meanwhile weighs the next. The last block is scored twice, which
  // spares a branch. A *plain* step needs no mask and ends nothing, and so has none at all.
  template <bool kIsPlain>
  ISOLINE_DEVICE void step(uint32_t next, uint32_t end_key, Rows& rows, Scores& scores) {
    const bool is_last = !kIsPlain && next >= end_key;
    const bool ends_segment = !kIsPlain && (next % kSegmentKeys == 0 || is_last);
    KeyWeights weights;
    const uint64_t values = descriptor_of(stage_ + kValuesAt, kSlabBytes);
    if (!is_last) stage_ = take_stage();
    rows.prepare_to_add(scores, weights);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kKeyOctets; ++i) scores[i / 4][i % 4] = 0;
    pin(scores);
    pin(rows.sums);
    pin(weights);
    begin_wgmmas();
    score(scores);
    commit_wgmmas();
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCacheBlockTokens / 16; ++i) {
      wgmma<kType, true>(rows.sums, weights[i], advanced(values, i * 16 * kRowBytes));
    }
    commit_wgmmas();
    if (ends_segment) rows.end_segment();
    wait_for_wgmmas<1>();
    pin(scores);
    if (!kIsPlain && !is_last) rows.mask(next, scores);
    if (!is_last) rows.weigh(scores);
    wait_for_wgmmas<0>();
    pin(rows.sums);
    pin(weights);
    arrive(ring_.give_back());
    if (ends_segment) rows.add_segment();
  }

  ISOLINE_DEVICE void attend(const AttentionTask& task) {
    barrier_among(kConsumers);  // The queries of another tile may still be in use.
    fetch_queries<kPrefillTileRows, kSize, kConsumers>(task, 0);
    commit_copies();
    Rows rows(task);
    wait_for_copies<0>();
    barrier_among(kConsumers);
    stage_ = take_stage();
    Scores scores = {};
    complete_wgmmas([&] { score(scores); }, scores);
    rows.mask(task.first_key, scores);
    rows.weigh(scores);

    ISOLINE_NO_UNROLL
    for (uint32_t next = task.first_key; next < task.end_key;) {
      next += kCacheBlockTokens;
      const uint32_t segment_end = ceil_div(next, kSegmentKeys) * kSegmentKeys;
      const CommonKeys common = Rows::common_keys();
      const uint32_t unmasked_end = (common.last + 1) / kCacheBlockTokens * kCacheBlockTokens;
      const uint32_t end = next >= common.first ? smaller(segment_end, unmasked_end) : 0;
      ISOLINE_NO_UNROLL
      for (; next < end; next += kCacheBlockTokens) step<true>(next, task.end_key, rows, scores);
      step<false>(next, task.end_key, rows, scores);
    }
    rows.write_results();
  }

  const AttentionArgs& args_;
  uint32_t warpgroup_ = warpgroup_index();
  StageRing<kStages> ring_{kMbarriersAt};
  uint32_t stage_ = 0;  // The offset of the latest that has been taken.
};

template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_by_wgmma(const AttentionArgs& args) {
  WgmmaAttention<kType, kSize>(args).run();
}

}  // namespace isoline::backends::cuda::kernels
