#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/packed_matrix.h"

namespace isoline::backends::cpu {
namespace {

using checkpoint::QuantizedRows;

constexpr size_t kLaneBytes = 4;

// A lane of each of four neighbouring channels.
using Quad = uint32_t __attribute__((vector_size(16)));
constexpr size_t kQuadChannels = sizeof(Quad) / kLaneBytes;
using QuadRows = std::array<const uint8_t*, kQuadChannels>;

// The next four lanes of each row, by their place in it.
std::array<Quad, 4> load_across(const QuadRows& rows, size_t first) {
  const auto load = [&](size_t row) {
    Quad lanes;
    std::memcpy(&lanes, rows[row] + first, sizeof lanes);
    return lanes;
  };
  const auto zip = [](Quad a, Quad b) {
    return std::pair(__builtin_shufflevector(a, b, 0, 4, 1, 5),
                     __builtin_shufflevector(a, b, 2, 6, 3, 7));
  };
  const auto [even_low, even_high] = zip(load(0), load(2));
  const auto [odd_low, odd_high] = zip(load(1), load(3));
  const auto [a, b] = zip(even_low, odd_low);
  const auto [c, d] = zip(even_high, odd_high);
  return {a, b, c, d};
}

// A panel is the stream that IntegerFormat describes, and then each channel's factor if it has one.
class IntegerMatrix final : public PackedMatrix {
 public:
  IntegerMatrix(const graph::Weight& weight, size_t terms)
      : PackedMatrix(weight.rows()),
        stored_(*weight.quantization()),
        form_{{stored_.code, stored_.scale_type, stored_.has_zeros, stored_.has_offsets,
               stored_.has_sub_scales()},
              QuantBlocks(stored_, weight.columns())},
        nibbles_(low_bits_of(stored_.code) == 4),
        high_bits_(high_bits_of(stored_.code)),
        groups_(ceil_div(form_.blocks.count(), form_.blocks.per_group)),
        scale_bytes_(kPanelWidth * size_of(stored_.scale_type) * (stored_.has_offsets ? 2 : 1)),
        header_bytes_(kPanelWidth * (stored_.has_sub_scales() ? (stored_.has_offsets ? 2 : 1)
                                                              : (stored_.has_zeros ? 1 : 0))),
        low_bytes_(kPanelWidth * form_.blocks.length / (nibbles_ ? 2 : 1)),
        block_bytes_(low_bytes_ + kPanelWidth * form_.blocks.length * high_bits_ / 8),
        group_bytes_(header_bytes_ + form_.blocks.per_group * block_bytes_),
        stream_bytes_(ceil_div(groups_, stored_.groups_per_scale) * scale_bytes_ +
                      groups_ * header_bytes_ + form_.blocks.count() * block_bytes_) {
    form_.format.blocks_per_scale = form_.blocks.per_scale;
    form_.terms = terms;
    panel_bytes_ = stream_bytes_ + (stored_.has_factors ? kPanelWidth * sizeof(float) : 0);
  }

  void pack(const graph::Weight& weight, size_t first, size_t count,
            std::vector<std::byte>& buffer) const override {
    // A panel at a time, so that its codes stay in the cache.
    for (size_t channel = first; channel < first + count; channel += kPanelWidth) {
      const size_t width = std::min(kPanelWidth, first + count - channel);
      const QuantizedRows rows = weight.read_codes(checkpoint::consecutive_rows(channel, width));
      write_codes(in_block_order(rows.codes.data(), width, weight.columns(), buffer),
                  {channel, width});
      write_scales(rows, channel);
    }
  }

  checkpoint::PanelLayout layout() const override {
    constexpr size_t kLaneBits = 8 * kLaneBytes;
    const size_t places = form_.blocks.per_group * form_.blocks.length;
    const checkpoint::Digit by_scale{0,
                                     8 * (scale_bytes_ + stored_.groups_per_scale * group_bytes_)};
    const auto then_by_group = [&](checkpoint::Digits digits) {
      if (stored_.has_sub_scales()) digits.push_back({stored_.groups_per_scale, 8 * group_bytes_});
      digits.push_back(by_scale);
      return digits;
    };
    const auto bytes_at = [&](size_t offset) {
      return checkpoint::Field{8 * (scale_bytes_ + offset), {{0, 8}}, then_by_group({})};
    };
    checkpoint::PanelLayout layout{kPanelWidth, panel_bytes_, places};
    const size_t per_byte = nibbles_ ? 2 : 1;
    layout.values = {8 * (scale_bytes_ + header_bytes_), {{0, kLaneBits}}};
    layout.values.by_index =
        then_by_group({{kLaneBytes, 8},
                       {per_byte, 4},
                       {places / kLaneBytes / per_byte, kPanelWidth * kLaneBits}});
    if (high_bits_ > 0) {
      layout.high_bits = {layout.values.first + 8 * low_bytes_, layout.values.by_row,
                          then_by_group({{kLaneBytes, 8}, {places / kLaneBytes, high_bits_}})};
    }
    layout.scales = {0, {{0, 8 * size_of(stored_.scale_type)}}, {by_scale}};
    if (stored_.scale_type == DType::kE4m3) layout.scales.by_row = {{kPanelWidth / 2, 16}, {0, 8}};
    if (stored_.has_offsets) layout.offsets = {4 * scale_bytes_, layout.scales.by_row, {by_scale}};
    if (stored_.has_zeros) layout.zeros = bytes_at(0);
    if (stored_.has_sub_scales()) layout.sub_scales = bytes_at(0);
    if (stored_.has_sub_scales() && stored_.has_offsets) layout.sub_offsets = bytes_at(kPanelWidth);
    if (stored_.has_factors) layout.factors = {8 * stream_bytes_, {{0, 32}}};
    return layout;
  }

  void read_channel(size_t channel, std::span<float> out) const override {
    const QuantBlocks& blocks = form_.blocks;
    auto row = QuantizedRows::blank(stored_, 1, out.size());
    for (size_t block = 0; block < blocks.count(); ++block) {
      const auto* from = reinterpret_cast<const uint8_t*>(block_at(channel, block));
      for (size_t k = 0; k < blocks.length; ++k) {
        const size_t step = k / kLaneBytes;
        uint8_t code =
            from[(nibbles_ ? step / 2 : step) * kPanelWidth * kLaneBytes + k % kLaneBytes];
        if (nibbles_) code = step % 2 == 0 ? code & 0x0FU : code >> 4U;
        if (high_bits_ > 0) {
          const unsigned high = from[low_bytes_ + k % kLaneBytes] >> (step * high_bits_);
          code |= static_cast<uint8_t>((high & ((1U << high_bits_) - 1)) << 4U);
        }
        const uint32_t column = blocks.column_at(block * blocks.length + k);
        if (column != QuantBlocks::kPadding) row.codes[column] = code;
      }
    }
    for (size_t i = 0; i < row.scales.columns(); ++i) {
      const std::byte* scale = scale_at(channel, i);
      widen(stored_.scale_type, scale, row.scales.row(0).subspan(i, 1));
      if (stored_.has_offsets)
        widen(stored_.scale_type, scale + scale_bytes_ / 2, row.offsets.row(0).subspan(i, 1));
    }
    for (size_t g = 0; g < groups_ && header_bytes_ > 0; ++g) {
      const auto* header = reinterpret_cast<const uint8_t*>(header_at(channel, g));
      (stored_.has_zeros ? row.zeros : row.sub_scales)[g] = header[0];
      if (stored_.has_offsets) row.sub_offsets[g] = header[kPanelWidth];
    }
    if (stored_.has_factors) row.factors = {factors(channel / kPanelWidth)[channel % kPanelWidth]};
    std::ranges::copy(dequantize(stored_, row).values(), out.begin());
  }

  void multiply(const PanelTask& task) const override {
    task.kernels.quant_gemm(args_for(task, 0));
    finish(task, 0);
  }

  const InputForm* input_form() const override { return &form_; }

 private:
  void multi_stream_gemv(const PanelTask& task, size_t count) const override {
    std::array<QuantGemmArgs, kMaxStreams> matmuls{};
    for (size_t i = 0; i < count; ++i) matmuls[i] = args_for(task, i);
    task.kernels.multi_stream_quant_gemv(matmuls.data(), count);
    for (size_t i = 0; i < count; ++i) finish(task, i);
  }

  // Whether a matmul's sums are still to be joined or scaled.
  bool needs_finishing() const { return form_.terms > 1 || stored_.has_factors; }

  // With the `i`th panel from the task's.
  QuantGemmArgs args_for(const PanelTask& task, size_t i) const {
    const size_t rows = task.rows * form_.terms;
    return {.x = task.rounded + task.first_row * form_.terms * form_.scaled_bytes(),
            .x_stride = task.all_rows * form_.terms,
            .rows = rows,
            .panel = panel(task.panel + i),
            .panel_bytes = panel_bytes_,
            .format = form_.format,
            .blocks = form_.blocks.count(),
            .blocks_per_group = form_.blocks.per_group,
            .sums = (needs_finishing() ? task.spare : task.sums) + i * rows * kPanelWidth,
            .prefetch_next = task.prefetch_next + i * panel_bytes_,
            .epilogue = form_.terms == 1 ? task.epilogue : nullptr};
  }

  void finish(const PanelTask& task, size_t i) const {
    if (!needs_finishing()) return;
    const size_t offset = i * task.rows * kPanelWidth;
    task.kernels.add_scaled({.rows = task.rows,
                             .parts = task.spare + offset * form_.terms,
                             .parts_per_row = form_.terms,
                             .scales = stored_.has_factors ? factors(task.panel + i) : nullptr,
                             .sums = task.sums + offset});
  }

  const uint8_t* in_block_order(const uint8_t* codes, size_t rows, size_t columns,
                                std::vector<std::byte>& buffer) const {
    if (form_.blocks.order.empty()) return codes;
    buffer.resize(rows * form_.blocks.order.size());
    auto* out = reinterpret_cast<uint8_t*>(buffer.data());
    for (size_t row = 0; row < rows; ++row, codes += columns) {
      for (const uint32_t column : form_.blocks.order) {
        *out++ = column == QuantBlocks::kPadding ? 0 : codes[column];
      }
    }
    return reinterpret_cast<const uint8_t*>(buffer.data());
  }

  void write_codes(const uint8_t* codes, Range channels) const {
    const size_t places = form_.blocks.places;
    const std::vector<uint8_t> zeros(places);
    std::vector<std::byte*> blocks(form_.blocks.count());
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = block_at(channels.first, i);
    for (size_t done = 0; done < channels.count; done += kQuadChannels) {
      QuadRows rows{};
      for (size_t i = 0; i < rows.size(); ++i)
        rows[i] = done + i < channels.count ? codes + (done + i) * places : zeros.data();
      for (size_t i = 0; i < blocks.size(); ++i)
        write_block(rows, i * form_.blocks.length, blocks[i] + done * kLaneBytes);
    }
  }

  void write_block(const QuadRows& rows, size_t first, std::byte* out) const {
    const bool nibbles = nibbles_;
    const auto high_bits = static_cast<uint32_t>(high_bits_);
    const size_t steps = form_.blocks.length / kLaneBytes;
    const auto put = [&](Quad lanes) {
      std::memcpy(std::exchange(out, out + kPanelWidth * kLaneBytes), &lanes, sizeof lanes);
    };
    constexpr uint32_t kLow = 0x0F0F'0F0F;
    Quad high{};
    const auto put_pair = [&](Quad a, Quad b, uint32_t step) {
      put(nibbles ? (a & kLow) | (b & kLow) << 4U : a);
      if (!nibbles) put(b);
      if (high_bits > 0)
        high |= ((a >> 4U & kLow) | (b >> 4U & kLow) << high_bits) << (step * high_bits);
    };
    for (uint32_t step = 0; step < steps; step += 4) {
      const auto [a, b, c, d] = load_across(rows, first + step * kLaneBytes);
      put_pair(a, b, step);
      put_pair(c, d, step + 2);
    }
    if (high_bits > 0) put(high);
  }

  // Of the channels of one panel, from its first on.
  void write_scales(const QuantizedRows& rows, size_t channel) const {
    const size_t count = rows.scales.rows();
    const auto write_floats = [&](const Matrix& values, size_t offset) {
      for (size_t index = 0; index < values.columns(); ++index) {
        std::array<float, kPanelWidth> across{};
        for (size_t i = 0; i < count; ++i) across[lane_of(i)] = values.row(i)[index];
        narrow(across, stored_.scale_type, scale_at(channel, index) + offset);
      }
    };
    const auto write_bytes = [&](std::span<const uint8_t> values, size_t offset) {
      const size_t stride = values.size() / count;
      for (size_t g = 0; g < groups_; ++g) {
        std::byte* out = header_at(channel, g) + offset;
#pragma GCC unroll 8
        for (size_t i = 0; i < count; ++i) out[i] = std::byte{values[i * stride + g]};
      }
    };
    write_floats(rows.scales, 0);
    if (stored_.has_offsets) write_floats(rows.offsets, scale_bytes_ / 2);
    if (header_bytes_ > 0) write_bytes(stored_.has_zeros ? rows.zeros : rows.sub_scales, 0);
    if (header_bytes_ > kPanelWidth) write_bytes(rows.sub_offsets, kPanelWidth);
    for (size_t i = 0; i < count && stored_.has_factors; ++i)
      factors(channel / kPanelWidth)[i] = rows.factors[i] / rows.divisor;
  }

  // Among the scales.
  size_t lane_of(size_t channel) const {
    constexpr size_t kHalf = kPanelWidth / 2;
    const size_t lane = channel % kPanelWidth;
    return stored_.scale_type == DType::kE4m3 ? lane % kHalf * 2 + lane / kHalf : lane;
  }
  std::byte* scale_at(size_t channel, size_t index) const {
    return panel(channel / kPanelWidth) +
           index * (scale_bytes_ + stored_.groups_per_scale * group_bytes_) +
           lane_of(channel) * size_of(stored_.scale_type);
  }
  // After any scales and offsets.
  std::byte* group_at(size_t channel, size_t group) const {
    return panel(channel / kPanelWidth) + (group / stored_.groups_per_scale + 1) * scale_bytes_ +
           group * group_bytes_;
  }
  std::byte* header_at(size_t channel, size_t group) const {
    return group_at(channel, group) + channel % kPanelWidth;
  }
  std::byte* block_at(size_t channel, size_t block) const {
    return group_at(channel, block / form_.blocks.per_group) + header_bytes_ +
           block % form_.blocks.per_group * block_bytes_ + channel % kPanelWidth * kLaneBytes;
  }
  float* factors(size_t index) const {
    return reinterpret_cast<float*>(panel(index) + stream_bytes_);
  }

  checkpoint::Quantization stored_;
  InputForm form_;
  bool nibbles_;
  size_t high_bits_;
  size_t groups_;
  size_t scale_bytes_;   // With any offsets.
  size_t header_bytes_;  // A group's zero points, or its sub-scales and sub-offsets.
  size_t low_bytes_;     // Of a block, without its high bits.
  size_t block_bytes_;
  size_t group_bytes_;
  size_t stream_bytes_;
};

}  // namespace

std::unique_ptr<PackedMatrix> make_integer_matrix(const graph::Weight& weight, size_t terms) {
  return std::make_unique<IntegerMatrix>(weight, terms);
}

}  // namespace isoline::backends::cpu
