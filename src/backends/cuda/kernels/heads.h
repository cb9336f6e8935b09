#pragma once

#include "backends/cuda/kernels/numbers.h"

// The norm, the rotation and the scale of attention's heads, with the CPU's bits.
namespace isoline::backends::cuda::kernels {

// The row of one token's key in the cache. Its value's is `values_at` rows further.
ISOLINE_DEVICE std::byte* key_row(const CacheLayer& cache, uint32_t block, uint32_t head,
                                  uint32_t token) {
  return cache.data + block * cache.block_bytes +
         (head * (kCacheBlockTokens + cache.values_at) + token) * cache.row_bytes;
}

// Half a warp's head. The whole warp must take part, so a half that has none repeats another's.
class Head {
 public:
  // `which` is 0 for a query, 1 for a key and 2 for a value.
  ISOLINE_DEVICE Head(const HeadsArgs& args, uint32_t row, uint32_t which, uint32_t head)
      : args_(args),
        part_(args.parts[which]),
        row_(row),
        head_(head),
        x_(floats_of(part_.x, row) + head * args.head_size),
        out_(args.queries) {
    out_.data = row_of(out_, row) + head * args.padded_size * size_of(out_.type);
    if (which > 0) {
      const auto* slots = step_array<uint32_t>(args.step, &args.step->slots_at);
      const uint32_t slot = load(slots + (row * args.cache.groups + args.cache.group));
      const uint32_t token = slot % kCacheBlockTokens + (which - 1) * args.cache.values_at;
      out_ = {key_row(args.cache, slot / kCacheBlockTokens, head, token), 0, args.cache.type};
    }
    float squares = 0;
    if (part_.gains != nullptr) {
      gains_ = gains_for(adapter_of(&args.step->tokens, row), part_.norm_node, part_.gains);
      ISOLINE_UNROLL_BY_4
      for (uint32_t i = lane_index() % kSumLanes; i < args.head_size; i += kSumLanes) {
        squares += load(x_ + i) * load(x_ + i);
      }
    }
    squares = sum_of_lanes(kSumLanes, squares);
    norm_ = 1 / sqrtf(squares / static_cast<float>(args.head_size) + part_.epsilon);
  }

  // Calls put(column, pair) for so many columns, with zeros after the head's own.
  template <typename Put>
  ISOLINE_DEVICE void for_each_pair(uint32_t columns, Put put) const {
    constexpr uint32_t kBatch = 4;  // Loads cannot pass a store, so they are all asked for first.
    const float scale = part_.scales != nullptr ? load(part_.scales + head_) : 1;
    const uint32_t lane = lane_index() % kSumLanes;
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < columns; first += kBatch * kSumLanes) {
      float y[kBatch];
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        const uint32_t column = first + i * kSumLanes + lane;
        y[i] = rotated(smaller(column, args_.head_size - 1)) * scale;
        if (column >= args_.head_size) y[i] = 0;
      }
      // Neighbouring lanes trade, so that each has two neighbouring columns.
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; i += 2) {
        const bool is_even = lane % 2 == 0;
        const float other = shuffle_xor(is_even ? y[i + 1] : y[i], 1);
        const uint32_t column = first + (i + lane % 2) * kSumLanes + lane / 2 * 2;
        if (column < columns)
          put(column, is_even ? Floats2{y[i], other} : Floats2{other, y[i + 1]});
      }
    }
  }

  // Among the queries, or into the cache.
  ISOLINE_DEVICE void store(uint32_t column, Floats2 pair) const {
    if (!is_float8(out_.type)) return store_elements(out_, 0, column, pair);
    store_element(out_, 0, column, pair[0]);
    store_element(out_, 0, column + 1, pair[1]);
  }

 private:
  ISOLINE_DEVICE float normed(uint32_t i) const {
    const float gain = gains_ != nullptr ? load(gains_ + i) : 1;
    return gains_ != nullptr ? load(x_ + i) * norm_ * gain : load(x_ + i);
  }

  // Without a branch, which would keep one element's loads from overlapping the next one's.
  ISOLINE_DEVICE float rotated(uint32_t i) const {
    const uint32_t half = part_.frequencies;
    const bool turns = i < 2 * half;
    const uint32_t run = i * part_.inverse_distance >> 20U;
    const bool is_first = run % 2 == 0;
    const uint32_t j = i - (run + 1) / 2 * part_.distance;
    const float* angles = part_.angles + size_t{row_} * 2 * half + j;
    const float cos = turns ? load(angles) : 1;
    const float sin = turns ? load(angles + half) : 0;
    const float own = normed(i);
    const uint32_t partner = is_first ? i + part_.distance : i - part_.distance;
    const float other = normed(turns ? partner : i) * sin;
    return turns ? fmaf(own, cos, is_first ? -other : other) : own;
  }

  const HeadsArgs& args_;
  const HeadsArgs::Part& part_;
  uint32_t row_;
  uint32_t head_;
  const float* x_;
  Rows out_;
  const float* gains_ = nullptr;
  float norm_;
};

ISOLINE_DEVICE void prepare_heads(const HeadsArgs& args) {
  if (block_x() >= load(&args.step->tokens.count)) return;
  uint32_t index = block_y() * kHeadsPerBlock + thread_index() / kSumLanes;
  uint32_t which = 0;
  for (; which < 2 && index >= args.parts[which].heads; ++which) index -= args.parts[which].heads;
  const bool is_live = index < args.parts[which].heads;
  const Head head(args, block_x(), is_live ? which : 0, is_live ? index : 0);
  head.for_each_pair(args.padded_size, [&](uint32_t column, Floats2 pair) {
    if (is_live) head.store(column, pair);
  });
}

}  // namespace isoline::backends::cuda::kernels
