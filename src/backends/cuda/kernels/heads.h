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
  // `which` is 0 for a query, 1 for a key and 2 for a value. This reads nothing that kernels write.
  ISOLINE_DEVICE Head(const HeadsArgs& args, uint32_t row, uint32_t which, uint32_t head)
      : args_(args),
        part_(args.parts[which]),
        x_(floats_of(part_.x, row) + head * args.head_size),
        angles_(part_.angles + size_t{row} * 2 * part_.frequencies),
        out_(args.queries),
        scale_(part_.scales != nullptr ? load(part_.scales + head) : 1) {
    out_.data = row_of(out_, row) + head * args.padded_size * size_of(out_.type);
    if (which > 0) {
      const auto* slots = step_array<uint32_t>(args.step, &args.step->slots_at);
      const uint32_t slot = load(slots + (row * args.cache.groups + args.cache.group));
      const uint32_t token = slot % kCacheBlockTokens + (which - 1) * args.cache.values_at;
      out_ = {key_row(args.cache, slot / kCacheBlockTokens, head, token), 0, args.cache.type};
    }
    if (part_.gains != nullptr) {
      gains_ = gains_for(adapter_of(&args.step->tokens, row), part_.norm_node, part_.gains);
    }
  }

  // For heads in whole quads. Calls put(column, quad) for kSize columns, with zeros after the
  // head's own. It waits for the earlier kernels as late as it can, and then for one round of
  // loads.
  template <uint32_t kSize, typename Put>
  ISOLINE_DEVICE void for_each_quad(Put put) const {
    constexpr uint32_t kQuads = kSize / 4 / kSumLanes;
    const uint32_t lane = lane_index() % kSumLanes;
    struct Quad {
      uint32_t column;
      Rotation rotation;
      Floats4 gains[2];
      Floats4 x[2];
      Floats4 cos;
      Floats4 sin;
    } quads[kQuads];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kQuads; ++i) {
      Quad& quad = quads[i];
      quad.column = smaller(4 * (i * kSumLanes + lane), args_.head_size - 4);
      quad.rotation = rotation_of(quad.column);
      quad.gains[0] = quad.gains[1] = quad.cos = quad.sin = {};
      if (gains_ != nullptr) quad.gains[0] = load_as<Floats4>(gains_ + quad.column);
      if (gains_ != nullptr) quad.gains[1] = load_as<Floats4>(gains_ + quad.rotation.partner);
    }
    wait_for_earlier_kernels();
    float terms[kSize / kSumLanes];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kSize / kSumLanes; ++i) {
      const uint32_t column = i * kSumLanes + lane;
      terms[i] = gains_ != nullptr && column < args_.head_size ? load(x_ + column) : 0;
    }
    ISOLINE_UNROLL
    for (Quad& quad : quads) {
      const float* angles = angles_ + quad.rotation.angle;
      quad.x[0] = load_as<Floats4>(x_ + quad.column);
      quad.x[1] = load_as<Floats4>(x_ + quad.rotation.partner);
      if (quad.rotation.turns) quad.cos = load_as<Floats4>(angles);
      if (quad.rotation.turns) quad.sin = load_as<Floats4>(angles + part_.frequencies);
    }
    float squares = 0;
    ISOLINE_UNROLL
    for (const float term : terms) squares += term * term;
    const float norm = norm_of(squares);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kQuads; ++i) {
      const Quad& quad = quads[i];
      const uint32_t column = 4 * (i * kSumLanes + lane);
      Floats4 y;
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) {
        y[e] =
            quad.rotation(normed(quad.x[0][e], norm, quad.gains[0][e]),
                          normed(quad.x[1][e], norm, quad.gains[1][e]), quad.cos[e], quad.sin[e]);
        y[e] = column < args_.head_size ? y[e] * scale_ : 0;
      }
      put(column, y);
    }
  }

  // The same for any head, a pair of columns at a time.
  template <typename Put>
  ISOLINE_DEVICE void for_each_pair(uint32_t columns, Put put) const {
    constexpr uint32_t kBatch = 4;  // Loads cannot pass a store, so they are all asked for first.
    const uint32_t lane = lane_index() % kSumLanes;
    wait_for_earlier_kernels();
    float squares = 0;
    ISOLINE_UNROLL_BY_4
    for (uint32_t i = lane; i < args_.head_size && gains_ != nullptr; i += kSumLanes) {
      squares += load(x_ + i) * load(x_ + i);
    }
    const float norm = norm_of(squares);
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < columns; first += kBatch * kSumLanes) {
      float y[kBatch];
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        const uint32_t column = first + i * kSumLanes + lane;
        y[i] = rotated(smaller(column, args_.head_size - 1), norm) * scale_;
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
  template <uint32_t kCount>
  ISOLINE_DEVICE void store(uint32_t column, Vector<float, kCount> y) const {
    if (!is_float8(out_.type)) return store_elements(out_, 0, column, y);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) store_element(out_, 0, column + i, y[i]);
  }
  ISOLINE_DEVICE std::byte* destination() const { return out_.data; }

 private:
  // Of one column. It has no branch, which would keep its loads from overlapping the next one's.
  struct Rotation {
    ISOLINE_DEVICE float operator()(float own, float other, float cos, float sin) const {
      return turns ? fmaf(own, cos, is_first ? -(other * sin) : other * sin) : own;
    }

    bool turns;
    bool is_first;
    uint32_t angle;
    uint32_t partner;
  };

  ISOLINE_DEVICE Rotation rotation_of(uint32_t column) const {
    const bool turns = column < 2 * part_.frequencies;
    const uint32_t run = column * part_.inverse_distance >> 20U;
    const uint32_t partner = run % 2 == 0 ? column + part_.distance : column - part_.distance;
    return {turns, run % 2 == 0, column - (run + 1) / 2 * part_.distance, turns ? partner : column};
  }

  ISOLINE_DEVICE float norm_of(float own_squares) const {
    const float squares = sum_of_lanes(kSumLanes, own_squares);
    return 1 / sqrtf(squares / static_cast<float>(args_.head_size) + part_.epsilon);
  }
  ISOLINE_DEVICE float normed(float x, float norm, float gain) const {
    return gains_ != nullptr ? x * norm * gain : x;
  }

  ISOLINE_DEVICE float rotated(uint32_t column, float norm) const {
    const Rotation rotation = rotation_of(column);
    const auto at = [&](uint32_t i) {
      return normed(load(x_ + i), norm, gains_ != nullptr ? load(gains_ + i) : 1);
    };
    const float* angles = angles_ + rotation.angle;
    return rotation(at(column), at(rotation.partner), rotation.turns ? load(angles) : 1,
                    rotation.turns ? load(angles + part_.frequencies) : 0);
  }

  const HeadsArgs& args_;
  const HeadsArgs::Part& part_;
  const float* x_;
  const float* angles_;
  Rows out_;
  float scale_;
  const float* gains_ = nullptr;
};

// With a kSize of zero, the heads may have any size.
template <uint32_t kSize>
ISOLINE_DEVICE void prepare_heads(const HeadsArgs& args) {
  if (block_x() >= load(&args.step->tokens.count)) return wait_for_earlier_kernels();
  uint32_t index = block_y() * kHeadsPerBlock + thread_index() / kSumLanes;
  uint32_t which = 0;
  for (; which < 2 && index >= args.parts[which].heads; ++which) index -= args.parts[which].heads;
  const bool is_live = index < args.parts[which].heads;
  const Head head(args, block_x(), is_live ? which : 0, is_live ? index : 0);
  const auto put = [&](uint32_t column, const auto& y) {
    if (is_live && column < args.padded_size) head.store(column, y);
  };
  if constexpr (kSize > 0) {
    head.for_each_quad<kSize>(put);
  } else {
    head.for_each_pair(args.padded_size, put);
  }
}

}  // namespace isoline::backends::cuda::kernels
