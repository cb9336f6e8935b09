#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/packed_matrix.h"

namespace isoline::backends::cpu {
namespace {

using checkpoint::QuantizedRows;

constexpr size_t kLaneBytes = 4;

// A panel is the stream that IntegerFormat describes, and then each channel's factor if it has one.
class IntegerMatrix final : public PackedMatrix {
 public:
  IntegerMatrix(const graph::Weight& weight, size_t terms)
      : PackedMatrix(weight.rows()),
        stored_(*weight.quantization()),
        form_{{stored_.code, stored_.scale_type, stored_.has_zeros},
              QuantBlocks(stored_, weight.columns())},
        nibbles_(bits_of(stored_.code) == 4),
        groups_(ceil_div(form_.blocks.count(), form_.blocks.per_group)),
        header_bytes_(kPanelWidth * (size_of(stored_.scale_type) + (stored_.has_zeros ? 1 : 0))),
        block_bytes_(kPanelWidth * form_.blocks.length / (nibbles_ ? 2 : 1)),
        stream_bytes_(groups_ * header_bytes_ + form_.blocks.count() * block_bytes_) {
    form_.terms = form_.blocks.terms_for(terms);
    panel_bytes_ = stream_bytes_ + (stored_.has_factors ? kPanelWidth * sizeof(float) : 0);
  }

  void pack(const graph::Weight& weight, size_t first, size_t count,
            std::vector<std::byte>& buffer) const override {
    constexpr size_t kChannelsAtOnce = 16;  // A cache line of the panel.
    const QuantizedRows rows = weight.read_codes(checkpoint::consecutive_rows(first, count));
    const size_t places = form_.blocks.places;
    for (size_t done = 0; done < count; done += kChannelsAtOnce) {
      const size_t width = std::min(kChannelsAtOnce, count - done);
      const uint8_t* codes =
          in_block_order(&rows.codes[done * weight.columns()], width, weight.columns(), buffer);
      for (size_t block = 0; block < form_.blocks.count(); ++block) {
        std::byte* out = block_at(first + done, block);
        for (size_t i = 0; i < width; ++i) {
          write_block(codes + i * places + block * form_.blocks.length, out + i * kLaneBytes);
        }
      }
    }
    for (size_t i = 0; i < count; ++i) write_scales(rows, i, first + i);
  }

  checkpoint::PanelLayout layout() const override {
    constexpr size_t kLaneBits = 8 * kLaneBytes;
    const size_t places = form_.blocks.per_group * form_.blocks.length;
    const checkpoint::Digit group{0, 8 * (header_bytes_ + form_.blocks.per_group * block_bytes_)};
    checkpoint::PanelLayout layout{kPanelWidth, panel_bytes_, places};
    const size_t per_byte = nibbles_ ? 2 : 1;
    layout.values = {8 * header_bytes_, {{0, kLaneBits}}};
    layout.values.by_index = {{kLaneBytes, 8},
                              {per_byte, 4},
                              {places / kLaneBytes / per_byte, kPanelWidth * kLaneBits},
                              group};
    layout.scales = {0, {{0, 8 * size_of(stored_.scale_type)}}, {group}};
    if (stored_.scale_type == DType::kE4m3) layout.scales.by_row = {{kPanelWidth / 2, 16}, {0, 8}};
    if (stored_.has_zeros) layout.zeros = {8 * (header_bytes_ - kPanelWidth), {{0, 8}}, {group}};
    if (stored_.has_factors) layout.factors = {8 * stream_bytes_, {{0, 32}}};
    return layout;
  }

  void read_channel(size_t channel, std::span<float> out) const override {
    const QuantBlocks& blocks = form_.blocks;
    const size_t groups = stored_.groups(out.size());
    QuantizedRows row{std::vector<uint8_t>(out.size()), Matrix(1, groups),
                      std::vector<uint8_t>(groups)};
    for (size_t block = 0; block < blocks.count(); ++block) {
      const auto* from = reinterpret_cast<const uint8_t*>(block_at(channel, block));
      for (size_t k = 0; k < blocks.length; ++k) {
        const size_t step = k / kLaneBytes;
        uint8_t code =
            from[(nibbles_ ? step / 2 : step) * kPanelWidth * kLaneBytes + k % kLaneBytes];
        if (nibbles_) code = step % 2 == 0 ? code & 0x0FU : code >> 4U;
        const uint32_t column = blocks.column_at(block * blocks.length + k);
        if (column != QuantBlocks::kPadding) row.codes[column] = code;
      }
    }
    for (size_t g = 0; g < groups_; ++g) {
      widen(stored_.scale_type, scale_at(channel, g), row.scales.row(0).subspan(g, 1));
      if (stored_.has_zeros) row.zeros[g] = std::to_integer<uint8_t>(*zero_at(channel, g));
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
    return {.x = task.rounded + task.first_row * form_.terms,
            .x_stride = task.all_rows * form_.terms,
            .rows = rows,
            .panel = panel(task.panel + i),
            .panel_bytes = panel_bytes_,
            .format = form_.format,
            .blocks = form_.blocks.count(),
            .blocks_per_group = form_.blocks.per_group,
            .sums = (needs_finishing() ? task.spare : task.sums) + i * rows * kPanelWidth,
            .prefetch_next = task.prefetch_next + i * panel_bytes_};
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

  void write_block(const uint8_t* codes, std::byte* out) const {
    const bool nibbles = nibbles_;
    for (const uint8_t* end = codes + form_.blocks.length; codes < end; codes += 2 * kLaneBytes) {
      std::array<uint32_t, 2> steps{};
      std::memcpy(steps.data(), codes, sizeof steps);
      if (nibbles) steps[0] |= steps[1] << 4U;
      for (size_t i = 0; i < (nibbles ? 1 : 2); ++i, out += kPanelWidth * kLaneBytes) {
        std::memcpy(out, &steps[i], kLaneBytes);
      }
    }
  }

  void write_scales(const QuantizedRows& rows, size_t row, size_t channel) const {
    for (size_t g = 0; g < groups_; ++g) {
      narrow(rows.scales.row(row).subspan(g, 1), stored_.scale_type, scale_at(channel, g));
      if (stored_.has_zeros) {
        *zero_at(channel, g) = std::byte{rows.zeros[row * rows.scales.columns() + g]};
      }
    }
    if (stored_.has_factors) {
      factors(channel / kPanelWidth)[channel % kPanelWidth] = rows.factors[row] / rows.divisor;
    }
  }

  std::byte* group_at(size_t channel, size_t group) const {
    return panel(channel / kPanelWidth) +
           group * (header_bytes_ + form_.blocks.per_group * block_bytes_);
  }
  std::byte* scale_at(size_t channel, size_t group) const {
    constexpr size_t kHalf = kPanelWidth / 2;
    const size_t lane = channel % kPanelWidth;
    return group_at(channel, group) + (stored_.scale_type == DType::kE4m3
                                           ? lane % kHalf * 2 + lane / kHalf
                                           : lane * size_of(stored_.scale_type));
  }
  std::byte* zero_at(size_t channel, size_t group) const {
    return group_at(channel, group) + header_bytes_ - kPanelWidth + channel % kPanelWidth;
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
  size_t groups_;
  size_t header_bytes_;
  size_t block_bytes_;
  size_t stream_bytes_;
};

}  // namespace

std::unique_ptr<PackedMatrix> make_integer_matrix(const graph::Weight& weight, size_t terms) {
  return std::make_unique<IntegerMatrix>(weight, terms);
}

}  // namespace isoline::backends::cpu
