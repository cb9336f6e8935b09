#pragma once

#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "checkpoint/rotation.h"
#include "support/numbers.h"

namespace isoline::test {

// Rounding the inputs, their product with one integer panel, and the sum of its residual terms. The
// operands must be exact in the formats that they are given in.
struct IntegerCall {
  using Code = checkpoint::Code;
  static constexpr size_t kWidth = backends::cpu::kPanelWidth;

  backends::cpu::IntegerFormat format;
  bool bf16_input;
  size_t terms;
  size_t rows;
  size_t blocks;
  size_t blocks_per_group;
  std::vector<float> x;        // [rows][depth]
  std::vector<uint8_t> codes;  // [depth][kWidth]
  std::vector<float> scales;   // [groups][kWidth]
  std::vector<uint8_t> zeros;  // [groups][kWidth]
  std::vector<float> factors;  // [kWidth]; empty for ones.
  std::vector<float> start;    // [rows][kWidth]; empty to start from zero.
  std::vector<float> offsets;  // As the scales. With sub-scales, only the first of those are used.
  std::vector<uint8_t> sub_scales;  // [groups][kWidth]
  std::vector<uint8_t> sub_offsets;
  size_t rotated_places = 0;

  size_t groups_per_scale() const {
    return format.has_sub_scales ? checkpoint::kSuperBlock / length() : 1;
  }
  size_t length() const { return backends::quant_block_length(format.code); }
  size_t depth() const { return blocks * length(); }
  size_t levels() const { return size_t{1} << checkpoint::bits_of(format.code); }

  template <typename Draw>
  static IntegerCall random(Numbers& numbers, size_t rows, const Draw& draw,
                            size_t most_blocks = 5) {
    constexpr std::array kCodes{Code::kUint8, Code::kUint8, Code::kUint4, Code::kUint4, Code::kE2m1,
                                Code::kUint4, Code::kUint3, Code::kUint5, Code::kUint6, Code::kIq4};
    constexpr size_t kFirstOfGguf = 5;
    constexpr std::array kScaleTypes{DType::kF32, DType::kF16, DType::kBf16, DType::kE4m3};
    constexpr size_t kKindsOfSuperBlock = 5;
    const size_t drawn = numbers.below(kCodes.size() + kKindsOfSuperBlock);
    const size_t kind = drawn % kCodes.size();
    const Code code = kCodes[kind];
    IntegerCall call{.format = {code, kScaleTypes[numbers.below(kScaleTypes.size())],
                                checkpoint::is_integer(code) && numbers.below(2) == 0},
                     .bf16_input = numbers.below(2) == 0,
                     .terms = 1 + numbers.below(backends::kMaxResidualTerms),
                     .rows = rows,
                     .blocks = 1 + numbers.below(most_blocks),
                     .blocks_per_group = 1 + numbers.below(3)};
    if (kind >= kFirstOfGguf) {
      const bool may_have_offsets = code != Code::kUint6 && code != Code::kIq4;
      call.format = {code, DType::kF16, false,
                     code == Code::kUint4 || (may_have_offsets && numbers.below(2) == 0),
                     numbers.below(3) > 0};
      call.blocks_per_group = 1;
    }
    if (drawn >= kCodes.size()) call.take_super_blocks(kind, numbers);
    const size_t scales = ceil_div(call.blocks, call.blocks_per_group) * kWidth;
    call.x = rounded_to(call.bf16_input ? DType::kBf16 : DType::kF32, draw(rows * call.depth()));
    call.codes = numbers.bytes(call.depth() * kWidth, call.levels());
    call.scales = rounded_to(call.format.scale_type, draw(scales));
    call.zeros = numbers.bytes(scales, call.levels());
    call.offsets = rounded_to(call.format.scale_type, draw(scales));
    call.sub_scales = numbers.bytes(scales, 256);
    for (uint8_t& byte : call.sub_scales) {
      if (call.format.blocks_per_scale == 1) break;
      byte = static_cast<uint8_t>(byte % 32 + checkpoint::kSubScaleZero +
                                  checkpoint::kLeastRotatedSubScale);
    }
    call.sub_offsets = numbers.bytes(scales, 256);
    if (numbers.below(2) == 0) call.factors = draw(kWidth);
    if (numbers.below(2) == 0) call.start = draw(rows * kWidth);
    return call;
  }

  // Kind 2 becomes a checkpoint's nibbles, and the others a rotated format.
  void take_super_blocks(size_t kind, Numbers& numbers) {
    blocks += numbers.below(2) * backends::kMaxBlocksPerScale;
    if (kind == 2) {
      format = {Code::kUint4, format.scale_type, format.has_zeros};
      format.blocks_per_scale = backends::kBlocksPerStoredScale;
      blocks_per_group *= format.blocks_per_scale;
      return;
    }
    const checkpoint::Quantization own =
        checkpoint::rotated_format(kind < 2 ? Code::kUint8 : Code::kUint4);
    format = {own.code, own.scale_type,       false,
              false,    own.has_sub_scales(), backends::kMaxBlocksPerScale};
    blocks_per_group = own.group / length();
    rotated_places = checkpoint::rotated_columns(depth() - numbers.below(2));
  }

  // As IntegerFormat describes it.
  std::vector<std::byte> panel() const {
    const size_t per_byte = 8 / checkpoint::low_bits_of(format.code);
    const size_t high_bits = checkpoint::high_bits_of(format.code);
    std::vector<std::byte> bytes;
    for (size_t block = 0; block < blocks; ++block) {
      if (block % blocks_per_group == 0) append_header(block / blocks_per_group, bytes);
      for (size_t k = block * length(); k < (block + 1) * length(); k += 4 * per_byte) {
        for (size_t i = 0; i < 4 * kWidth; ++i) {
          const size_t at = (k + i % 4) * kWidth + i / 4;
          const int high = per_byte == 2 ? codes[at + 4 * kWidth] << 4U : 0;
          bytes.push_back(
              static_cast<std::byte>((per_byte == 2 ? codes[at] % 16 : codes[at]) | high));
        }
      }
      for (size_t i = 0; i < 4 * kWidth && high_bits > 0; ++i) {
        std::byte& fields = bytes.emplace_back();
        for (size_t step = 0; step < length() / 4; ++step) {
          const uint8_t code = codes[(block * length() + 4 * step + i % 4) * kWidth + i / 4];
          fields |= std::byte{code} >> 4U << (step * high_bits);
        }
      }
    }
    return {bytes.begin(), bytes.end()};  // Of its exact size, for the address sanitizer.
  }

  void append_header(size_t group, std::vector<std::byte>& bytes) const {
    const auto append_floats = [&](const std::vector<float>& values) {
      for (size_t i = 0; i < kWidth && group % groups_per_scale() == 0; ++i) {
        const size_t channel = format.scale_type == DType::kE4m3 ? i / 2 + i % 2 * kWidth / 2 : i;
        const auto value = stored_as(format.scale_type, {&values[group * kWidth + channel], 1});
        for (const std::byte byte : value) bytes.push_back(byte);
      }
    };
    const auto append_bytes = [&](const std::vector<uint8_t>& values) {
      for (size_t i = 0; i < kWidth; ++i) bytes.push_back(std::byte{values[group * kWidth + i]});
    };
    append_floats(scales);
    if (format.has_offsets) append_floats(offsets);
    if (format.has_zeros) append_bytes(zeros);
    if (format.has_sub_scales) append_bytes(sub_scales);
    if (format.has_sub_scales && format.has_offsets) append_bytes(sub_offsets);
  }

  std::vector<float> run(const backends::cpu::Kernels& kernels) const {
    return format.blocks_per_scale == 1 ? run_with<backends::cpu::ActivationBlock>(kernels)
                                        : run_with<backends::cpu::ActivationSuperBlock>(kernels);
  }

  template <typename Block>
  std::vector<float> run_with(const backends::cpu::Kernels& kernels) const {
    using backends::cpu::Encoding;
    const Encoding encoding = bf16_input ? kernels.bf16_operands : Encoding::kF32;
    const auto input = stored_as(encoding == Encoding::kBf16 ? DType::kBf16 : DType::kF32, x);
    const size_t stride = rows * terms + 1;  // As if these rows were some of more.
    std::vector<Block> rounded(ceil_div(blocks, format.blocks_per_scale) * stride - 1);
    for (size_t row = 0; row < rows; ++row) {
      kernels.quantize_activations({.x = &input[row * depth() * size_of(encoding)],
                                    .x_encoding = encoding,
                                    .blocks = blocks,
                                    .format = format,
                                    .terms = terms,
                                    .out = &rounded[row * terms],
                                    .out_stride = stride,
                                    .rotated_places = rotated_places});
    }
    const std::vector<std::byte> bytes = panel();
    std::vector<float> parts(rows * terms * kWidth, kNan);
    kernels.quant_gemm({.x = rounded.data(),
                        .x_stride = stride,
                        .rows = rows * terms,
                        .panel = bytes.data(),
                        .panel_bytes = bytes.size(),
                        .format = format,
                        .blocks = blocks,
                        .blocks_per_group = blocks_per_group,
                        .sums = parts.data(),
                        .prefetch_next = bytes.data()});
    std::vector<float> sums = start;
    sums.resize(rows * kWidth, kNan);
    kernels.add_scaled({.rows = rows,
                        .parts = parts.data(),
                        .parts_per_row = terms,
                        .scales = factors.empty() ? nullptr : factors.data(),
                        .sums = sums.data(),
                        .accumulate = !start.empty()});
    return sums;
  }
};

}  // namespace isoline::test
