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
  scales_ = tabulate(layout_.scales, groups, 8 * size_of(type_));
  if (format.has_zeros) zeros_ = tabulate(layout_.zeros, groups, 8);
  if (format.has_factors) factors_ = tabulate(layout_.factors, 1, 32);
  // The last group may lack places that it has no columns for, so those are checked as they are
  // used.
  values_ = tabulate(layout_.values, 0, bits_of(format.code));
  values_.by_index.resize(groups * std::min(format.group, columns_));
  for (size_t i = 0; i < values_.by_index.size(); ++i) {
    const size_t place = i / format.group * layout_.group_places + i % format.group;
    values_.by_index[i] = offset_of(place, layout_.values.by_index);
  }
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

checkpoint::QuantizedRows Unpacker::read_codes(const std::byte* panels,
                                               const checkpoint::Quantization& format,
                                               checkpoint::Rows rows) const {
  const size_t groups = format.groups(columns_);
  std::vector<size_t> reordered;
  std::span<const size_t> bits = std::span(values_.by_index).first(columns_);
  if (format.reordering) {
    std::vector<size_t> filled(groups);
    for (const uint32_t g : *format.reordering) {
      reordered.push_back(values_.by_index[g * format.group + filled[g]++]);
    }
    bits = reordered;
  }
  const size_t width = bits_of(format.code);
  if (std::ranges::max(values_.by_row) + std::ranges::max(bits) + width > 8 * layout_.panel_bytes) {
    fail("a layout of the compiled model reaches outside its panel");
  }

  checkpoint::QuantizedRows out;
  out.codes.resize(rows.size() * columns_);
  out.scales = Matrix(rows.size(), groups);
  out.zeros.resize(format.has_zeros ? rows.size() * groups : 0);
  out.factors.resize(format.has_factors ? rows.size() : 0);
  std::vector<std::byte> scales(groups * size_of(type_));
  const unsigned mask = (1U << width) - 1;
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::byte* panel = panels + rows[i] / layout_.panel_rows * layout_.panel_bytes;
    const size_t first = values_.by_row[rows[i] % layout_.panel_rows];
    uint8_t* codes = &out.codes[i * columns_];
    for (const size_t offset : bits) {
      const size_t bit = first + offset;
      *codes++ = static_cast<uint8_t>(std::to_integer<unsigned>(panel[bit / 8]) >> bit % 8 & mask);
    }
    gather(panels, scales_, rows[i], size_of(type_), scales.data());
    widen(type_, scales.data(), out.scales.row(i));
    for (float& scale : out.scales.row(i)) scale /= static_cast<float>(layout_.scale_gain);
    if (format.has_zeros) gather(panels, zeros_, rows[i], 1, &out.zeros[i * groups]);
    if (format.has_factors) gather(panels, factors_, rows[i], sizeof(float), &out.factors[i]);
  }
  return out;
}

}  // namespace isoline::artifact
