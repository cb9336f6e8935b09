#include "backends/cuda/packed_matrix.h"

#include <bit>
#include <cstring>
#include <numeric>

namespace isoline::backends::cuda {
namespace {

using checkpoint::Code;

// Where a checkpoint stores channels as columns, fewer at once would make its reads too short.
constexpr size_t kChannelsAtOnce = 256;

MatrixLayout plain_layout(DType dtype, size_t columns) {
  const WeightKind kind = dtype == DType::kF32   ? WeightKind::kF32
                          : dtype == DType::kF16 ? WeightKind::kF16
                                                 : WeightKind::kBf16;
  return {.kind = kind, .records = u32(ceil_div(columns, record_places(kind)))};
}

WeightKind kind_of(Code code) {
  switch (code) {
    case Code::kUint8: return WeightKind::kInt8;
    case Code::kUint4: return WeightKind::kInt4;
    case Code::kE2m1: return WeightKind::kFp4;
    case Code::kUint3: return WeightKind::kInt3;
    case Code::kUint5: return WeightKind::kInt5;
    case Code::kUint6: return WeightKind::kInt6;
    case Code::kIq4: return WeightKind::kIq4;
    default: return WeightKind::kE4m3;
  }
}

MatrixLayout quantized_layout(const checkpoint::Quantization& format, const QuantBlocks& blocks) {
  const WeightKind kind = kind_of(format.code);
  const size_t per_record = record_blocks(kind);
  const bool has_one_slot =
      format.has_sub_scales() || (blocks.per_group >= blocks.count() && blocks.per_group > 1);
  const size_t per_slot = has_one_slot ? per_record : std::gcd(blocks.per_group, per_record);
  const size_t scales = per_record / per_slot * kStripChannels;
  const size_t scale_bytes = scales * size_of(format.scale_type);
  const size_t zeros_at = scales_at(kind) + scale_bytes;
  const size_t end =
      zeros_at + (format.has_offsets ? scale_bytes : (format.has_zeros ? scales : 0));
  const size_t sub_scale_bytes = format.has_sub_scales() ? per_record * kStripChannels : 0;
  // The kernels scale rotated bytes at the end of a group, and the inputs' scale may end sooner.
  const size_t most_in_group = format.is_rotated ? blocks.per_scale : SIZE_MAX;
  return {.kind = kind,
          .scale_type = format.scale_type,
          .zero = format.has_offsets ? Zero::kOffset
                                     : (format.has_zeros ? Zero::kStored : Zero::kMiddle),
          .scale_shift = static_cast<uint8_t>(std::countr_zero(per_slot)),
          .blocks_per_scale = static_cast<uint8_t>(blocks.per_scale),
          .rotated_places = u32(blocks.rotated_places),
          .blocks = u32(blocks.count()),
          .blocks_per_group = u32(std::min(blocks.per_group, most_in_group)),
          .records = u32(ceil_div(blocks.count(), per_record)),
          .zeros_at = u32(zeros_at),
          .sub_scales_at = format.has_sub_scales() ? u32(end) : 0,
          .record_bytes = u32(end + sub_scale_bytes * (format.has_offsets ? 2 : 1))};
}

// Writes consecutive channels, from the start of a strip, into zeroed memory.
class StripWriter {
 public:
  StripWriter(const MatrixLayout& layout, std::byte* strips) : layout_(layout), strips_(strips) {
    for (uint32_t place = 0; place < record_places(layout.kind); ++place) {
      bits_.push_back(bit_of_place(layout.kind, place));
    }
  }

  void write_bytes(size_t channel, std::span<const std::byte> row) const {
    for (size_t at = 0; at < row.size(); at += 16) {
      std::byte* piece = record_at(channel, at / kRowBytes) +
                         swizzled(channel % kStripChannels, at % kRowBytes / 16);
      std::memcpy(piece, &row[at], std::min<size_t>(16, row.size() - at));
    }
  }

  void write_codes(size_t channel, const uint8_t* codes, const QuantBlocks& blocks) const {
    std::vector<std::byte> row(size_t{layout_.records} * kRowBytes);
    const bool has_high_bits = high_bits_of(layout_.kind) > 0;
    for (size_t first = 0; first < blocks.places; first += bits_.size()) {
      std::byte* out = &row[first / bits_.size() * kRowBytes];
      const size_t count = std::min(bits_.size(), blocks.places - first);
      for (size_t i = 0; i < count; ++i) {
        const uint32_t column = blocks.column_at(first + i);
        if (column == QuantBlocks::kPadding) continue;
        std::byte code{codes[column]};
        if (has_high_bits) {
          const uint32_t at = high_bit_of_place(layout_.kind, channel % kStripChannels, u32(i));
          record_at(channel, first / bits_.size())[at / 8] |= code >> 4U << (at % 8);
          code &= std::byte{0x0F};
        }
        out[bits_[i] / 8] |= code << (bits_[i] % 8);
      }
    }
    write_bytes(channel, row);
  }

  void write_scales(size_t channel, const checkpoint::Quantization& format,
                    const checkpoint::QuantizedRows& rows, size_t groups) const {
    const uint32_t per_record = record_blocks(layout_.kind);
    const size_t per_group = ceil_div(format.group, size_t{block_places(layout_.kind)});
    const DType type = layout_.scale_type;
    for (uint32_t block = 0; block < layout_.blocks; block += 1U << layout_.scale_shift) {
      const size_t group = block / per_group / format.groups_per_scale;
      const size_t index =
          scale_index(block % per_record >> layout_.scale_shift, channel % kStripChannels);
      std::byte* record = record_at(channel, block / per_record);
      const auto write = [&](const Matrix& values, uint32_t at) {
        narrow(values.row(channel).subspan(group, 1), type, record + at + index * size_of(type));
      };
      write(rows.scales, scales_at(layout_.kind));
      if (format.has_offsets) write(rows.offsets, layout_.zeros_at);
      if (format.has_zeros)
        record[layout_.zeros_at + index] = std::byte{rows.zeros[channel * groups + group]};
    }
    for (uint32_t block = 0; block < layout_.blocks && format.has_sub_scales(); ++block) {
      std::byte* own = record_at(channel, block / per_record) +
                       scale_index(block % per_record, channel % kStripChannels);
      own[layout_.sub_scales_at] = std::byte{rows.sub_scales[channel * groups + block]};
      if (format.has_offsets)
        own[layout_.sub_offsets_at()] = std::byte{rows.sub_offsets[channel * groups + block]};
    }
  }

 private:
  std::byte* record_at(size_t channel, size_t record) const {
    return strips_ + channel / kStripChannels * layout_.strip_bytes() +
           record * layout_.record_bytes;
  }

  const MatrixLayout& layout_;
  std::byte* strips_;
  std::vector<uint32_t> bits_;  // By place in a record.
};

void write_plain(const graph::Weight& weight, DType dtype, Range channels, const StripWriter& out) {
  std::vector<std::byte> rows;
  weight.read_rows(channels.first, channels.count, dtype, rows);
  const size_t bytes = weight.columns() * size_of(dtype);
  for (size_t i = 0; i < channels.count; ++i) out.write_bytes(i, {&rows[i * bytes], bytes});
}

void write_quantized(const graph::Weight& weight, const QuantBlocks& blocks, Range channels,
                     const StripWriter& out, std::vector<float>& factors) {
  const checkpoint::QuantizedRows rows =
      weight.read_codes(checkpoint::consecutive_rows(channels.first, channels.count));
  const checkpoint::Quantization& format = *weight.quantization();
  for (size_t i = 0; i < channels.count; ++i) {
    out.write_codes(i, &rows.codes[i * weight.columns()], blocks);
    out.write_scales(i, format, rows, format.groups(weight.columns()));
    if (format.has_factors) factors.push_back(rows.factors[i] / rows.divisor);
  }
}

// Integer experts quantize their inputs each in its own way, so only their layouts must agree.
bool share_a_launch(const PackedMatrix* a, const PackedMatrix& b) {
  if (a == nullptr || a->layout != b.layout || a->places != b.places) return false;
  return takes_integers(b.layout.kind) || a->stacks_with(b);
}

}  // namespace

PackedMatrix::PackedMatrix(const graph::Weight& weight, const Precision& precision,
                           Allocator& allocator)
    : format(weight.quantization()), places(u32(weight.columns())) {
  const DType dtype = precision.rounding.weights.value_or(weight.dtype());
  if (format) {
    blocks.emplace(*format, weight.columns());
    places = u32(blocks->places);
    if (!blocks->order.empty()) {
      strips.columns = allocator.constant(places, [&] { return blocks->order; });
    }
  }
  const Stream* stream = allocator.stream();
  const auto upload = [stream](float* to, const std::vector<float>& values) {
    stream->upload(reinterpret_cast<std::byte*>(to), std::as_bytes(std::span(values)));
  };
  if (format && blocks->factors) {
    auto* factors = allocator.allocate_array<float>(weight.columns());
    strips.column_factors = factors;
    allocator.defer(1, [=, this](size_t /*part*/) { upload(factors, blocks->factors->get()); });
  }
  layout = format ? quantized_layout(*format, *blocks) : plain_layout(dtype, weight.columns());
  strips.strip_count = u32(ceil_div(weight.rows(), kStripChannels));
  std::byte* data = allocator.allocate(strips.strip_count * layout.strip_bytes());
  strips.strips = data;

  float* all_factors = nullptr;
  if (format && format->has_factors) {
    all_factors = allocator.allocate_array<float>(round_up(weight.rows(), kStripChannels));
    strips.factors = all_factors;
  }

  allocator.defer(ceil_div(weight.rows(), kChannelsAtOnce), [=, this](size_t part) {
    const size_t first = part * kChannelsAtOnce;
    const Range channels{first, std::min(kChannelsAtOnce, weight.rows() - first)};
    std::vector<std::byte> bytes(ceil_div(channels.count, kStripChannels) * layout.strip_bytes());
    const StripWriter writer(layout, bytes.data());
    std::vector<float> factors;
    blocks ? write_quantized(weight, *blocks, channels, writer, factors)
           : write_plain(weight, dtype, channels, writer);
    stream->upload(data + first / kStripChannels * layout.strip_bytes(), bytes);
    factors.resize(round_up(factors.size(), kStripChannels));
    if (all_factors != nullptr) upload(all_factors + first, factors);
  });
}

std::vector<size_t> one_of_each_format(const Matrices& matrices) {
  std::vector<size_t> found;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto is_alike = [&](size_t known) {
      return share_a_launch(matrices[i], *matrices[known]);
    };
    if (matrices[i] != nullptr && std::ranges::none_of(found, is_alike)) found.push_back(i);
  }
  return found;
}

MatrixBank make_bank(const Matrices& matrices, const Matrices& formats, size_t expert,
                     Allocator& allocator, const float* biases, size_t channels) {
  const auto member = [&](size_t i) {
    StripMatrix strips = matrices[i]->strips;
    if (biases != nullptr) strips.bias = biases + i * round_up(channels, kColumnUnit);
    return strips;
  };
  if (matrices.size() == 1) return {member(0)};
  const auto members = [&] {
    std::vector<StripMatrix> all(matrices.size());
    for (size_t i = 0; i < all.size(); ++i) {
      if (share_a_launch(formats[i], *formats[expert])) all[i] = member(i);
    }
    return all;
  };
  return {member(expert), allocator.constant(matrices.size(), members)};
}

}  // namespace isoline::backends::cuda
