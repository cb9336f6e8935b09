#include "artifact/unpacker.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace isoline::artifact {
namespace {

template <size_t kBytes>
void copy_elements(const std::byte* row, std::span<const size_t> bits, std::byte* out) {
  for (const size_t bit : bits) {
    std::memcpy(out, row + bit / 8, kBytes);
    out += kBytes;
  }
}

}  // namespace

Unpacker::Unpacker(const Form& form)
    : layout_(form.layout), columns_(form.columns), type_(form.dtype) {
  if (!form.quantization) {
    values_ = tabulate(layout_.values, columns_, 8 * size_of(type_));
    return;
  }
  const checkpoint::Quantization& format = *form.quantization;
  if (columns_ > 2 * layout_.panel_bytes) reject("a row is larger than its panel");
  const size_t groups = format.groups(columns_);
  type_ = layout_.wide_scales ? DType::kF32 : format.scale_type;
  const size_t scales = format.stored_scales(columns_);
  scales_ = tabulate(layout_.scales, scales, 8 * size_of(type_));
  if (format.has_offsets) offsets_ = tabulate(layout_.offsets, scales, 8 * size_of(type_));
  if (format.has_sub_scales()) sub_scales_ = tabulate(layout_.sub_scales, groups, 8);
  if (format.has_sub_scales() && format.has_offsets)
    sub_offsets_ = tabulate(layout_.sub_offsets, groups, 8);
  if (format.has_zeros) zeros_ = tabulate(layout_.zeros, groups, 8);
  if (format.has_factors) factors_ = tabulate(layout_.factors, 1, 32);
  values_ = tabulate_codes(layout_.values, format, low_bits_of(format.code));
  if (const size_t bits = high_bits_of(format.code); bits > 0)
    high_bits_ = tabulate_codes(layout_.high_bits, format, bits);
}

// The last group may lack places that it has no columns for, so those are checked as they are used.
Unpacker::Offsets Unpacker::tabulate_codes(const checkpoint::Field& field,
                                           const checkpoint::Quantization& format,
                                           size_t bits) const {
  Offsets offsets = tabulate(field, 0, bits);
  offsets.by_index.resize(format.groups(columns_) * std::min(format.group, columns_));
  for (size_t i = 0; i < offsets.by_index.size(); ++i) {
    const size_t place = i / format.group * layout_.group_places + i % format.group;
    offsets.by_index[i] = offset_of(place, field.by_index);
  }
  return offsets;
}

Unpacker::Offsets Unpacker::tabulate(const checkpoint::Field& field, size_t count,
                                     size_t bits) const {
  if (count * bits > 8 * layout_.panel_bytes) reject("a row is larger than its panel");
  Offsets offsets{std::vector<size_t>(layout_.panel_rows), std::vector<size_t>(count)};
  size_t end = bits;
  for (const auto& [table, digits, first] :
       {std::tuple(&offsets.by_row, &field.by_row, field.first),
        std::tuple(&offsets.by_index, &field.by_index, size_t{0})}) {
    size_t furthest = 0;
    for (size_t i = 0; i < table->size(); ++i) {
      const size_t bit = (*table)[i] = first + offset_of(i, *digits);
      if (bit % std::min<size_t>(bits, 8) != 0) reject("a layout splits an element");
      furthest = std::max(furthest, bit);
    }
    end += furthest;
  }
  if (end > 8 * layout_.panel_bytes) reject("a layout reaches outside its panel");
  return offsets;
}

void Unpacker::gather(const std::byte* panels, const Offsets& offsets, size_t row,
                      size_t element_bytes, void* out) const {
  const std::byte* start = panels + row / layout_.panel_rows * layout_.panel_bytes +
                           offsets.by_row[row % layout_.panel_rows] / 8;
  auto copy = copy_elements<4>;
  if (element_bytes < 4) copy = element_bytes == 2 ? copy_elements<2> : copy_elements<1>;
  copy(start, offsets.by_index, static_cast<std::byte*>(out));
}

void Unpacker::read_values(const std::byte* panels, size_t first_row,
                           std::span<std::byte> out) const {
  const size_t row_bytes = columns_ * size_of(type_);
  for (size_t i = 0; i < out.size() / row_bytes; ++i) {
    gather(panels, values_, first_row + i, size_of(type_), &out[i * row_bytes]);
  }
}

void Unpacker::gather_bits(const std::byte* panels, const Offsets& offsets,
                           const checkpoint::Quantization& format, checkpoint::Rows rows,
                           size_t width, size_t shift, uint8_t* codes) const {
  std::vector<size_t> reordered;
  std::span<const size_t> bits = std::span(offsets.by_index).first(columns_);
  if (format.reordering) {
    std::vector<size_t> filled(format.groups(columns_));
    for (const uint32_t g : *format.reordering) {
      reordered.push_back(offsets.by_index[g * format.group + filled[g]++]);
    }
    bits = reordered;
  }
  if (std::ranges::max(offsets.by_row) + std::ranges::max(bits) + width > 8 * layout_.panel_bytes) {
    fail("a layout of the compiled model reaches outside its panel");
  }
  const unsigned mask = (1U << width) - 1;
  for (const size_t row : rows) {
    const std::byte* panel = panels + row / layout_.panel_rows * layout_.panel_bytes;
    const size_t first = offsets.by_row[row % layout_.panel_rows];
    for (const size_t offset : bits) {
      const size_t bit = first + offset;
      const unsigned field = std::to_integer<unsigned>(panel[bit / 8]) >> bit % 8 & mask;
      *codes++ |= static_cast<uint8_t>(field << shift);
    }
  }
}

checkpoint::QuantizedRows Unpacker::read_codes(const std::byte* panels,
                                               const checkpoint::Quantization& format,
                                               checkpoint::Rows rows) const {
  auto out = checkpoint::QuantizedRows::blank(format, rows.size(), columns_);
  const size_t high = high_bits_of(format.code);
  const size_t low = bits_of(format.code) - high;
  gather_bits(panels, values_, format, rows, low, 0, out.codes.data());
  if (high > 0) gather_bits(panels, high_bits_, format, rows, high, low, out.codes.data());

  const size_t groups = format.groups(columns_);
  std::vector<std::byte> stored(groups * size_of(type_));
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto read_floats = [&](const Offsets& offsets, std::span<float> values) {
      gather(panels, offsets, rows[i], size_of(type_), stored.data());
      widen(type_, stored.data(), values);
      for (float& value : values) value /= static_cast<float>(layout_.scale_gain);
    };
    read_floats(scales_, out.scales.row(i));
    if (format.has_offsets) read_floats(offsets_, out.offsets.row(i));
    if (format.has_sub_scales()) {
      gather(panels, sub_scales_, rows[i], 1, &out.sub_scales[i * groups]);
      if (format.has_offsets)
        gather(panels, sub_offsets_, rows[i], 1, &out.sub_offsets[i * groups]);
    }
    if (format.has_zeros) gather(panels, zeros_, rows[i], 1, &out.zeros[i * groups]);
    if (format.has_factors) gather(panels, factors_, rows[i], sizeof(float), &out.factors[i]);
  }
  return out;
}

}  // namespace isoline::artifact
