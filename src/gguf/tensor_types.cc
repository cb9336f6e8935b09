#include "gguf/tensor_types.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "base/error.h"

namespace isoline::gguf {
namespace {

using checkpoint::Code;
using checkpoint::kSubScaleZero;
using checkpoint::kSuperBlock;

template <size_t kCount>
using Bytes = std::array<uint8_t, kCount>;

// ggml packs small fields in runs: consecutive runs of kRun elements share kRun bytes, from the
// lowest bits up.
template <size_t kBits, size_t kRun, size_t kCount>
Bytes<kCount> unpack(const uint8_t* packed) {
  constexpr size_t kPerByte = 8 / kBits;
  Bytes<kCount> fields;
#pragma GCC unroll 32
  for (size_t run = 0; run < kCount / kRun; ++run) {
    for (size_t i = 0; i < kRun; ++i) {
      fields[run * kRun + i] =
          packed[run / kPerByte * kRun + i] >> (run % kPerByte * kBits) & ((1U << kBits) - 1);
    }
  }
  return fields;
}

template <size_t kLowBits, size_t kCount>
Bytes<kCount> joined(Bytes<kCount> low, const Bytes<kCount>& high) {
  for (size_t i = 0; i < kCount; ++i) low[i] |= static_cast<uint8_t>(high[i] << kLowBits);
  return low;
}

// `zero` is the number that stands for 0 among `values`.
template <size_t kCount>
Bytes<kCount> as_sub_scales(Bytes<kCount> values, int zero = 0) {
  for (uint8_t& value : values) value += static_cast<uint8_t>(kSubScaleZero - zero);
  return values;
}

float half_at(const uint8_t* stored) {
  return to_float(static_cast<F16>(stored[0] | stored[1] << 8U));
}

template <size_t kColumns, size_t kGroups = 0>
struct Block {
  Bytes<kColumns> codes;
  float scale;
  float offset = 0;
  Bytes<kGroups> sub_scales{};
  Bytes<kGroups> sub_offsets{};
};
using SmallBlock = Block<32>;

Bytes<32> nibbles(const uint8_t* packed) { return unpack<4, 16, 32>(packed); }
Bytes<32> five_bits(const uint8_t* packed) {
  return joined<4>(nibbles(packed + 4), unpack<1, 1, 32>(packed));
}

SmallBlock q8_0(const uint8_t* b) {
  Bytes<32> codes;
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = b[2 + i] ^ 0x80U;
  return {codes, half_at(b)};
}
SmallBlock q4_0(const uint8_t* b) { return {nibbles(b + 2), half_at(b)}; }  // And IQ4_NL.
SmallBlock q4_1(const uint8_t* b) { return {nibbles(b + 4), half_at(b), -half_at(b + 2)}; }
SmallBlock q5_0(const uint8_t* b) { return {five_bits(b + 2), half_at(b)}; }
SmallBlock q5_1(const uint8_t* b) { return {five_bits(b + 4), half_at(b), -half_at(b + 2)}; }
SmallBlock mxfp4(const uint8_t* b) { return {nibbles(b + 1), from_e8m0(b[0])}; }

Block<kSuperBlock, 16> q2_k(const uint8_t* b) {
  Bytes<16> scales;
  Bytes<16> offsets;
  for (size_t i = 0; i < 16; ++i) {
    scales[i] = b[i] & 0x0FU;
    offsets[i] = b[i] >> 4U;
  }
  return {unpack<2, 32, kSuperBlock>(b + 16), half_at(b + 80), half_at(b + 82),
          as_sub_scales(scales), as_sub_scales(offsets)};
}

Block<kSuperBlock, 16> q3_k(const uint8_t* b) {
  return {joined<2>(unpack<2, 32, kSuperBlock>(b + 32), unpack<1, 32, kSuperBlock>(b)),
          half_at(b + 108), 0,
          as_sub_scales(joined<4>(unpack<4, 8, 16>(b + 96), unpack<2, 4, 16>(b + 104)), 32)};
}

// Q4_K and Q5_K start alike: two halves, and then eight sub-scales and sub-offsets of six bits. The
// first four of each have a byte; the others are split between a nibble and those bytes' top bits.
Block<kSuperBlock, 8> with_k_header(const uint8_t* b, const Bytes<kSuperBlock>& codes) {
  std::array<Bytes<8>, 2> both;
  for (size_t kind = 0; kind < 2; ++kind) {
    for (size_t i = 0; i < 4; ++i) {
      const uint8_t byte = b[4 + 4 * kind + i];
      both[kind][i] = byte & 0x3FU;
      both[kind][4 + i] =
          static_cast<uint8_t>((b[12 + i] >> (4 * kind) & 0x0FU) | (byte >> 6U << 4U));
    }
  }
  return {codes, half_at(b), half_at(b + 2), as_sub_scales(both[0]), as_sub_scales(both[1])};
}
Block<kSuperBlock, 8> q4_k(const uint8_t* b) {
  return with_k_header(b, unpack<4, 32, kSuperBlock>(b + 16));
}
Block<kSuperBlock, 8> q5_k(const uint8_t* b) {
  return with_k_header(
      b, joined<4>(unpack<4, 32, kSuperBlock>(b + 48), unpack<1, 32, kSuperBlock>(b + 16)));
}

Block<kSuperBlock, 16> q6_k(const uint8_t* b) {
  return {joined<4>(unpack<4, 64, kSuperBlock>(b), unpack<2, 32, kSuperBlock>(b + 128)),
          half_at(b + 208), 0, as_sub_scales(unpack<8, 16, 16>(b + 192))};
}

Block<kSuperBlock, 8> iq4_xs(const uint8_t* b) {
  return {unpack<4, 16, kSuperBlock>(b + 8), half_at(b), 0,
          as_sub_scales(joined<4>(unpack<4, 1, 8>(b + 4), unpack<2, 1, 8>(b + 2)), 32)};
}

template <size_t kCount>
void append(const Bytes<kCount>& bytes, uint8_t*& out) {
  if constexpr (kCount > 0) std::memcpy(std::exchange(out, out + kCount), bytes.data(), kCount);
}

template <auto kRead, size_t kBytes>
[[gnu::flatten]] void split_row(const uint8_t* stored, size_t blocks, RowParts out) {
  for (size_t i = 0; i < blocks; ++i) {
    const auto block = kRead(stored + i * kBytes);
    append(block.codes, out.codes);
    out.scales[i] = block.scale;
    append(block.sub_scales, out.sub_scales);
    if (out.offsets == nullptr) continue;
    out.offsets[i] = block.offset;
    append(block.sub_offsets, out.sub_offsets);
  }
}

constexpr bool kWithOffsets = true;

template <auto kRead, size_t kBytes>
TensorType quantized(std::string_view name, Code code, bool has_offsets = false) {
  constexpr decltype(kRead(nullptr)) kShape{};
  constexpr size_t kGroups = std::max<size_t>(kShape.sub_scales.size(), 1);
  const checkpoint::Quantization format{
      .code = code,
      .group = kShape.codes.size() / kGroups,
      .scale_type = code == Code::kE2m1 ? DType::kE8m0 : DType::kF16,
      .has_offsets = has_offsets,
      .groups_per_scale = kGroups};
  return {name, kShape.codes.size(), kBytes, DType::kF32, format, split_row<kRead, kBytes>};
}

const std::map<uint32_t, TensorType>& tensor_types() {
  static const std::map<uint32_t, TensorType> kTypes{
      {0, {"F32", 1, 4, DType::kF32}},
      {1, {"F16", 1, 2, DType::kF16}},
      {2, quantized<q4_0, 18>("Q4_0", Code::kUint4)},
      {3, quantized<q4_1, 20>("Q4_1", Code::kUint4, kWithOffsets)},
      {6, quantized<q5_0, 22>("Q5_0", Code::kUint5)},
      {7, quantized<q5_1, 24>("Q5_1", Code::kUint5, kWithOffsets)},
      {8, quantized<q8_0, 34>("Q8_0", Code::kUint8)},
      {10, quantized<q2_k, 84>("Q2_K", Code::kUint3, kWithOffsets)},
      {11, quantized<q3_k, 110>("Q3_K", Code::kUint3)},
      {12, quantized<q4_k, 144>("Q4_K", Code::kUint4, kWithOffsets)},
      {13, quantized<q5_k, 176>("Q5_K", Code::kUint5, kWithOffsets)},
      {14, quantized<q6_k, 210>("Q6_K", Code::kUint6)},
      {20, quantized<q4_0, 18>("IQ4_NL", Code::kIq4)},
      {23, quantized<iq4_xs, 136>("IQ4_XS", Code::kIq4)},
      {30, {"BF16", 1, 2, DType::kBf16}},
      {39, quantized<mxfp4, 17>("MXFP4", Code::kE2m1)},
  };
  return kTypes;
}

}  // namespace

const TensorType& tensor_type(uint32_t number, std::string_view tensor) {
  if (const auto found = tensor_types().find(number); found != tensor_types().end())
    return found->second;
  static const std::map<uint32_t, std::string> kOthers{
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
      {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
      {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},  {34, "TQ1_0"},
      {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"},   {43, "F8_E4M3"}};
  std::vector<std::string_view> known;
  for (const auto& [key, type] : tensor_types()) known.push_back(type.name);
  reject("tensor {} has the type {}, which is not supported; use a file of only {}, such as Q4_K_M",
         tensor, kOthers.contains(number) ? kOthers.at(number) : fmt::format("number {}", number),
         fmt::join(known, ", "));
}

const TensorType& tensor_type(std::string_view name) {
  return std::ranges::find(tensor_types(), name, [](const auto& each) { return each.second.name; })
      ->second;
}

}  // namespace isoline::gguf
