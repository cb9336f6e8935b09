#pragma once

#include "backends/cuda/kernels/attention.h"

// Attention with the CPU's bits. In turn, a thread takes a key, a warp a row's softmax, and a
// thread a column of the values. A head that is wider than a block takes several.
namespace isoline::backends::cuda::kernels {

class FmaAttention {
 public:
  ISOLINE_DEVICE explicit FmaAttention(const AttentionTask& task)
      : task_(task),
        type_(task.args.cache.type),
        odd_first_(type_ == DType::kBf16 || is_float8(type_) ? 1 : 0) {}

  ISOLINE_DEVICE void run() {
    const uint32_t size = task_.args.head_size;
    for (uint32_t i = thread_index(); i < kRows * size; i += kFmaAttentionThreads) {
      const uint32_t row = i / size;
      const float query = row < task_.tile.rows
                              ? load_element(task_.query_of(row), task_.args.queries.type, i % size)
                              : 0;
      store_shared(at(kQueriesAt, i % size, row), query);
    }
    const uint32_t column =
        block_x() % fma_blocks_per_head(size) * kFmaAttentionThreads + thread_index();
    Softmax softmax[kRows];
    float totals[kRows] = {};
    ISOLINE_NO_UNROLL
    for (uint32_t first = task_.first_key / kSegmentKeys * kSegmentKeys; first < task_.end_key;
         first += kSegmentKeys) {
      barrier();
      score_key(first + thread_index());
      barrier();
      weigh_row(warp_index());
      barrier();
      if (column >= task_.args.head_size) continue;
      float sums[kRows] = {};
      add_values(first, column, sums);
      ISOLINE_UNROLL
      for (uint32_t row = 0; row < kRows; ++row) {
        const SoftmaxMerge merge(softmax[row], load_shared<Softmax>(kSoftmaxAt + 8 * row));
        totals[row] = merge(totals[row], sums[row]);
      }
    }
    ISOLINE_UNROLL
    for (uint32_t row = 0; row < kRows; ++row) {
      task_.write<1>(row, column, softmax[row],
                     [&](uint32_t /*run*/) { return Vector<float, 1>{totals[row]}; });
    }
  }

 private:
  static constexpr uint32_t kRows = kFmaAttentionRows;
  static constexpr uint32_t kQueriesAt = 0;                                     // [column][row]
  static constexpr uint32_t kScoresAt = 4 * kRows * kMaxHeadSize;               // [row][key]
  static constexpr uint32_t kWeightsAt = kScoresAt + 4 * kRows * kSegmentKeys;  // [key][row]
  static constexpr uint32_t kSoftmaxAt = kWeightsAt + 4 * kRows * kSegmentKeys;
  static_assert(kFmaAttentionThreads == kRows * kWarpSize);

  ISOLINE_DEVICE static uint32_t at(uint32_t table, uint32_t index, uint32_t row) {
    return table + 4 * (index * kRows + row);
  }

  // Adds x times each row's entry of the table.
  ISOLINE_DEVICE static void accumulate(float x, uint32_t table, uint32_t index,
                                        float (&sums)[kRows]) {
    ISOLINE_UNROLL
    for (uint32_t first = 0; first < kRows; first += 4) {
      const auto factors = load_shared<Floats4>(at(table, index, first));
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4; ++i) sums[first + i] = fmaf(x, factors[i], sums[first + i]);
    }
  }

  ISOLINE_DEVICE void score_key(uint32_t key) const {
    float scores[kRows] = {};
    if (key >= task_.first_key && key < task_.end_key) {
      const std::byte* elements = task_.key_at(key);
      ISOLINE_UNROLL_BY_4
      for (uint32_t i = 0; i < task_.args.head_size; ++i) {
        accumulate(load_element(elements, type_, i ^ odd_first_), kQueriesAt, i ^ odd_first_,
                   scores);
      }
    }
    ISOLINE_UNROLL
    for (uint32_t row = 0; row < kRows; ++row) {
      const bool is_visible = key >= task_.first_visible(row) && key <= task_.last_visible(row);
      store_shared(kScoresAt + 4 * (row * kSegmentKeys + thread_index()),
                   is_visible ? scores[row] : -kInfinity);
    }
  }

  ISOLINE_DEVICE void weigh_row(uint32_t row) const {
    const auto score = [&](uint32_t key) {
      return load_shared<float>(kScoresAt + 4 * (row * kSegmentKeys + key));
    };
    float max = -kInfinity;
    for (uint32_t key = lane_index(); key < kSegmentKeys; key += kWarpSize)
      max = larger(score(key), max);
    max = largest_of_lanes(kWarpSize, max);
    const float scale = load(task_.args.key_scales + task_.kv_head);
    float sum = 0;
    for (uint32_t key = lane_index(); key < kSegmentKeys && lane_index() < kSumLanes;
         key += kSumLanes) {
      float weight = exp_of((score(key) - (max == -kInfinity ? 0 : max)) * scale);
      if (task_.args.queries.rounds_to_bf16) weight = round_to_bf16(weight);
      store_shared(at(kWeightsAt, key, row), weight);
      sum += weight;
    }
    sum = sum_of_lanes(kSumLanes, sum);
    if (lane_index() == 0) store_shared(kSoftmaxAt + 8 * row, Softmax{max * scale, sum});
  }

  ISOLINE_DEVICE void add_values(uint32_t origin, uint32_t column, float (&sums)[kRows]) const {
    const uint32_t end = smaller(origin + kSegmentKeys, task_.end_key);
    for (uint32_t first = larger(origin, task_.first_key); first < end;
         first += kCacheBlockTokens) {
      const std::byte* values = task_.key_at(first) + task_.values_offset();
      const uint32_t count = smaller(+kCacheBlockTokens, end - first);
      ISOLINE_UNROLL_BY_4
      for (uint32_t i = 0; i < count + count % 2; ++i) {
        const uint32_t token = i ^ odd_first_;
        if (token >= count) continue;
        const float value =
            load_element(values + token * task_.args.cache.row_bytes, type_, column);
        accumulate(value, kWeightsAt, first - origin + token, sums);
      }
    }
  }

  const AttentionTask& task_;
  DType type_;
  uint32_t odd_first_;  // The CPU takes BF16 and FP8 in pairs, and the odd element first.
};

ISOLINE_DEVICE void attend_by_fma(const AttentionArgs& args) {
  const uint32_t blocks = fma_blocks_per_head(args.head_size);
  for_each_task(args, blocks, [&](const AttentionTask& task) {
    FmaAttention(task).run();
    if (const AttentionTask done = task.reloaded(); done.is_split()) end_split(done, blocks);
  });
}

}  // namespace isoline::backends::cuda::kernels
