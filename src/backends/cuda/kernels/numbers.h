#pragma once

#include ISOLINE_SIMT

#include <cmath>
#include <type_traits>

#include "backends/cuda/kernels/args.h"
#include "base/float8.h"

// Number formats and sums, with the bits of backends/cpu/kernels/vec.h.
namespace isoline::backends::cuda::kernels {

inline constexpr float kInfinity = __builtin_inff();

ISOLINE_DEVICE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
ISOLINE_DEVICE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
ISOLINE_DEVICE uint32_t lane_index() { return thread_index() % kWarpSize; }
ISOLINE_DEVICE uint32_t warp_index() { return thread_index() / kWarpSize; }

// For floats, both give `b` if either is a NaN.
template <typename T>
ISOLINE_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
ISOLINE_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}
ISOLINE_DEVICE uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

template <typename T>
ISOLINE_DEVICE T load_as(const void* from) {
  return load(static_cast<const T*>(from));
}

template <typename T>
ISOLINE_DEVICE void store_as(void* to, T value) {
  store(static_cast<T*>(to), value);
}

// The array that a field of the header gives the offset of.
template <typename T>
ISOLINE_DEVICE const T* step_array(const StepHeader* step, const uint32_t* offset) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(step) + load(offset));
}

ISOLINE_DEVICE const TokenInfo* token_info(const StepHeader* step, uint32_t row) {
  return step_array<TokenInfo>(step, &step->tokens_at) + row;
}

// The row's adapter, as its Deltas by node; or null.
ISOLINE_DEVICE const Delta* adapter_of(const StepRows* rows, uint32_t row) {
  const Delta* const* adapters = load(&rows->adapters);
  return adapters != nullptr ? load(adapters + row) : nullptr;
}

// A norm's gains, or those that the row's adapter has for it.
ISOLINE_DEVICE const float* gains_for(const Delta* adapter, uint32_t node, const float* own) {
  const float* given = adapter != nullptr ? load(&adapter[node].gains) : nullptr;
  return given != nullptr ? given : own;
}

// Integers in the order of the floats.
ISOLINE_DEVICE uint32_t key_of(float x) {
  const uint32_t bits = x == 0 ? 0 : bits_of(x);
  return bits >> 31U != 0 ? ~bits : bits | 0x8000'0000U;
}
ISOLINE_DEVICE float float_of_key(uint32_t key) {
  return float_of(key >> 31U != 0 ? key & 0x7FFF'FFFFU : ~key);
}
// Of equal logits, the first has the larger key.
ISOLINE_DEVICE uint64_t rank_key(float logit, uint32_t index) {
  return uint64_t{key_of(logit)} << 32U | ~index;
}
ISOLINE_DEVICE float logit_in(uint64_t key) {
  return float_of_key(static_cast<uint32_t>(key >> 32U));
}

ISOLINE_DEVICE float shuffle_xor(float x, uint32_t mask) {
  return float_of(shuffle_xor(bits_of(x), mask));
}
ISOLINE_DEVICE uint64_t shuffle_xor(uint64_t x, uint32_t mask) {
  const uint64_t high = shuffle_xor(static_cast<uint32_t>(x >> 32U), mask);
  return high << 32U | shuffle_xor(static_cast<uint32_t>(x), mask);
}

// Combines each group of `lanes` neighbours into all of them, folding them in halves. The whole
// warp must take part.
template <typename T, typename Combine>
ISOLINE_DEVICE T across_lanes(uint32_t lanes, T x, Combine combine) {
  ISOLINE_UNROLL
  for (uint32_t distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) x = combine(x, shuffle_xor(x, distance));
  }
  return x;
}
template <typename T>
ISOLINE_DEVICE T sum_of_lanes(uint32_t lanes, T x) {
  return across_lanes(lanes, x, [](T a, T b) { return a + b; });
}
// The sum over the earlier lanes. `total` becomes that over all.
ISOLINE_DEVICE uint64_t sum_of_earlier_lanes(uint64_t& total) {
  uint64_t before = 0;
  ISOLINE_UNROLL
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t others = shuffle_xor(total, distance);
    if ((lane_index() & distance) != 0) before += others;
    total += others;
  }
  return before;
}
template <typename T>
ISOLINE_DEVICE T largest_of_lanes(uint32_t lanes, T x) {
  return across_lanes(lanes, x, [](T a, T b) { return larger(a, b); });
}

// The CPU sums element i into lane i % 16, and then folds the lanes.
inline constexpr uint32_t kSumLanes = 16;

ISOLINE_DEVICE float widen_bf16(uint32_t bits) { return float_of(bits << 16U); }
ISOLINE_DEVICE float round_to_bf16(float x) { return widen_bf16(pack_bf16(x, x)); }

ISOLINE_DEVICE float widen_e8m0(uint32_t code) {
  return float_of(larger((code & 0xFFU) << 23U, uint32_t{kSmallestE8m0Bits}));
}

// E4M3's bits, moved to where float16 has them, are the value over 256.
ISOLINE_DEVICE float widen_e4m3_over_256(uint32_t code) {
  return widen_f16(static_cast<uint16_t>((code & 0x80U) << 8U | (code & 0x7FU) << 7U));
}

// Only the low bits of `bits` count.
ISOLINE_DEVICE float widen(DType type, uint32_t bits) {
  switch (type) {
    case DType::kF32: return float_of(bits);
    case DType::kBf16: return widen_bf16(bits);
    case DType::kF16: return widen_f16(static_cast<uint16_t>(bits));
    case DType::kE5m2: return widen_f16(static_cast<uint16_t>(bits << 8U));
    default:
      return (bits & 0x7FU) == kFloat8Nan ? float_of(0x7FC0'0000U)
                                          : 256 * widen_e4m3_over_256(bits);
  }
}

// The type is not FP8.
ISOLINE_DEVICE float rounded(DType type, float x) {
  if (type == DType::kF32) return x;
  return widen(type, type == DType::kBf16 ? pack_bf16(x, x) : pack_f16(x, x));
}

ISOLINE_DEVICE float load_element(const std::byte* row, DType type, uint32_t column) {
  if (type == DType::kF32) return load_as<float>(row + 4 * column);
  if (is_float8(type)) return widen(type, load_as<uint8_t>(row + column));
  return widen(type, load_as<uint16_t>(row + 2 * column));
}

ISOLINE_DEVICE void store_element(std::byte* row, DType type, uint32_t column, float x) {
  switch (type) {
    case DType::kF32: return store_as(row + 4 * column, x);
    case DType::kBf16: return store_as(row + 2 * column, static_cast<uint16_t>(pack_bf16(x, x)));
    case DType::kF16: return store_as(row + 2 * column, static_cast<uint16_t>(pack_f16(x, x)));
    case DType::kE4m3: return store_as(row + column, to_float8<kE4m3Format>(x));
    default: return store_as(row + column, to_float8<kE5m2Format>(x));
  }
}

ISOLINE_DEVICE std::byte* row_of(const Rows& rows, uint32_t row) {
  return rows.data + size_t{row} * rows.stride;
}
ISOLINE_DEVICE float* floats_of(const Rows& rows, uint32_t row) {
  return reinterpret_cast<float*>(row_of(rows, row));
}
ISOLINE_DEVICE float load_element(const Rows& rows, uint32_t row, uint32_t column) {
  return load_element(row_of(rows, row), rows.type, column);
}
ISOLINE_DEVICE void store_element(const Rows& rows, uint32_t row, uint32_t column, float x) {
  store_element(row_of(rows, row), rows.type, column, rows.rounds_to_bf16 ? round_to_bf16(x) : x);
}

// In these, the column is a multiple of the count, and the type is not FP8. A load waits only when
// it is widened, so a kernel can ask for several first.
ISOLINE_DEVICE Words4 load_unwidened(const Rows& rows, uint32_t row, uint32_t column) {
  if (rows.type == DType::kF32) return load_as<Words4>(floats_of(rows, row) + column);
  const auto pairs = load_as<Words2>(row_of(rows, row) + 2 * column);
  return {pairs[0], pairs[1]};
}
ISOLINE_DEVICE Floats4 widen(DType type, const Words4& words) {
  if (type == DType::kF32) return __builtin_bit_cast(Floats4, words);
  const auto all = [&](DType half) {
    return Floats4{widen(half, words[0]), widen(half, words[0] >> 16U), widen(half, words[1]),
                   widen(half, words[1] >> 16U)};
  };
  return type == DType::kBf16 ? all(DType::kBf16) : all(DType::kF16);
}

template <uint32_t kCount>
ISOLINE_DEVICE void store_elements(const Rows& rows, uint32_t row, uint32_t column,
                                   Vector<float, kCount> x) {
  if (rows.type == DType::kF32) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) x[i] = rows.rounds_to_bf16 ? round_to_bf16(x[i]) : x[i];
    return store_as(row_of(rows, row) + 4 * column, x);
  }
  Vector<uint32_t, kCount / 2> pairs;
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kCount; i += 2) {
    pairs[i / 2] = rows.type == DType::kBf16 ? pack_bf16(x[i], x[i + 1]) : pack_f16(x[i], x[i + 1]);
  }
  store_as(row_of(rows, row) + 2 * column, pairs);
}

// Calls use(rows) in a way that spares the accesses within it their tests of the format.
template <typename Use>
ISOLINE_DEVICE void with_constant_type(const Rows& rows, Use use) {
  if (rows.type == DType::kBf16) return use(Rows{rows.data, rows.stride, DType::kBf16});
  if (rows.type == DType::kF16) return use(Rows{rows.data, rows.stride, DType::kF16});
  if (rows.rounds_to_bf16) return use(Rows{rows.data, rows.stride, DType::kF32, true});
  use(Rows{rows.data, rows.stride, DType::kF32});
}

ISOLINE_DEVICE Floats4 plus(const Floats4& a, const Floats4& b) {
  return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
}
ISOLINE_DEVICE Floats4 times(const Floats4& a, const Floats4& b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}

// Four channels' factors and biases. Where there are none, these leave every float as it is.
struct Affine {
  ISOLINE_DEVICE Affine(const float* all_factors, const float* biases, uint32_t channel) {
    if (all_factors != nullptr) factors = load_as<Floats4>(all_factors + channel);
    if (biases != nullptr) bias = load_as<Floats4>(biases + channel);
  }
  ISOLINE_DEVICE Floats4 operator()(const Floats4& y) const {
    return plus(times(y, factors), bias);
  }

  Floats4 factors{1, 1, 1, 1};
  Floats4 bias{-0.0F, -0.0F, -0.0F, -0.0F};
};

// For x <= 0. Zero below -86.
ISOLINE_DEVICE float exp_of(float x) {
  constexpr float kShifter = 0x1.8p23F + 127;
  const float power = fmaf(x, 0x1.715476p0F, kShifter);
  const float n = power - kShifter;
  const float r = fmaf(n, -0x1.7F7D1Cp-20F, fmaf(n, -0x1.62E4p-1F, x));
  float series = fmaf(1.0F / 720, r, 1.0F / 120);
  series = fmaf(series, r, 1.0F / 24);
  series = fmaf(series, r, 1.0F / 6);
  series = fmaf(series, r, 0.5F);
  series = fmaf(fmaf(series, r, 1), r, 1);
  return x < -86 ? 0 : series * float_of(bits_of(power) << 23U);
}

template <DType kType>
ISOLINE_DEVICE void mma(Floats4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  kType == DType::kBf16 ? mma_bf16(c, a, b0, b1) : mma_f16(c, a, b0, b1);
}
template <DType kType>
ISOLINE_DEVICE uint32_t pack(float low, float high) {
  return kType == DType::kBf16 ? pack_bf16(low, high) : pack_f16(low, high);
}

}  // namespace isoline::backends::cuda::kernels
