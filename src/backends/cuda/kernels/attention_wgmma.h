#pragma once

#include "backends/cuda/kernels/attention_prefill.h"
#include "backends/cuda/kernels/stage_ring.h"
#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

// Hopper's attention for many rows. The last warpgroup fetches cache blocks into a ring, and each
// of the others has 64 rows. They take turns to multiply, so one's softmax hides the other's matmuls.
template <DType kType, uint32_t kSize>
class WgmmaAttention {
 public:
  ISOLINE_DEVICE explicit WgmmaAttention(const AttentionArgs& args) : args_(args) {}

  ISOLINE_DEVICE void run() {
    constexpr uint32_t kParts = kSize / kColumns;
    // An FP8 cache is widened by plain stores, which only a warp's own arrival covers.
    ring_.init(kWarpgroupSize + kWarpgroupSize / kWarpSize, kConsumers / kWarpSize);
    barrier();
    if (warpgroup_index() < kConsumers / kWarpgroupSize) {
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

  ISOLINE_DEVICE static void score(uint64_t queries, uint32_t stage, Scores& scores) {
    ISOLINE_UNROLL
    for (uint32_t step = 0; step < kSize / 16; ++step) {
      wgmma<kType>(scores, advanced(queries, step / 4 * kPrefillTileRows * kRowBytes + step % 4 * 32),
                   advanced(descriptor_of(stage), step / 4 * kSlabBytes + step % 4 * 32));
    }
  }

  ISOLINE_DEVICE void attend(const AttentionTask& task) {
    barrier_among(kConsumers);  // The queries of another tile may still be in use.
    fetch_queries<kPrefillTileRows, kSize, kConsumers>(task, 0);
    commit_copies();
    Rows rows(task);
    wait_for_copies<0>();
    barrier_among(kConsumers);
    const uint64_t queries = descriptor_of(warpgroup_index() * 64 * kRowBytes);
    uint32_t stage = take_stage();
    Scores scores = {};
    complete_wgmmas([&] { score(queries, stage, scores); }, scores);
    const uint32_t own = warpgroup_index();
    if (own == 1) give_turn<2>(0, kConsumers);
    rows.weigh(task.first_key, scores);
    ISOLINE_NO_UNROLL
    for (uint32_t first = task.first_key; first < task.end_key; first += kCacheBlockTokens) {
      const uint32_t next = first + kCacheBlockTokens;
      const bool is_last = next >= task.end_key;
      const bool ends_segment = next % kSegmentKeys == 0 || is_last;
      KeyWeights weights;
      rows.prepare_to_add(scores, weights);
      // The next block is weighed while this one's values are added. The last is scored twice,
      // which spares a branch.
      const uint64_t values = descriptor_of(stage + kValuesAt, kSlabBytes);
      if (!is_last) stage = take_stage();
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kKeyOctets; ++i) scores[i / 4][i % 4] = 0;
      wait_for_turn<2>(own, kConsumers);
      pin(scores);
      pin(rows.sums);
      pin(weights);
      begin_wgmmas();
      score(queries, stage, scores);
      commit_wgmmas();
      ISOLINE_UNROLL
      for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
        wgmma<kType, true>(rows.sums, weights[step], advanced(values, step * 16 * kRowBytes));
      }
      commit_wgmmas();
      if (own == 0 || !is_last) give_turn<2>(1 - own, kConsumers);
      if (ends_segment) rows.end_segment();
      wait_for_wgmmas<1>();
      pin(scores);
      if (!is_last) rows.weigh(next, scores);
      wait_for_wgmmas<0>();
      pin(rows.sums);
      pin(weights);
      arrive(ring_.give_back());
      if (ends_segment) rows.add_segment();
    }
    rows.write_results();
  }

  const AttentionArgs& args_;
  StageRing<kStages> ring_{kMbarriersAt};
};

template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_by_wgmma(const AttentionArgs& args) {
  WgmmaAttention<kType, kSize>(args).run();
}

}  // namespace isoline::backends::cuda::kernels
