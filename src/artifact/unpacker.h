#pragma once

#include "artifact/weight_index.h"

namespace isoline::artifact {

// Reads rows out of panels of any layout. It knows nothing of the kernels.
class Unpacker {
 public:
  // Rejects a layout that reaches outside its panel, or has an element that spans a byte's edge.
  explicit Unpacker(const Form& form);

  void read_values(const std::byte* panels, size_t first_row, std::span<std::byte> out) const;
  // `format` is the form's, with the weight's own tables.
  checkpoint::QuantizedRows read_codes(const std::byte* panels,
                                       const checkpoint::Quantization& format,
                                       checkpoint::Rows rows) const;

 private:
  // Each element's bit within a panel is the sum of one of each.
  struct Offsets {
    std::vector<size_t> by_row;
    std::vector<size_t> by_index;
  };

  Offsets tabulate(const checkpoint::Field& field, size_t count, size_t bits) const;
  Offsets tabulate_codes(const checkpoint::Field& field, const checkpoint::Quantization& format,
                         size_t bits) const;
  // Adds `width` bits to each of `codes`, from bit `shift` on.
  void gather_bits(const std::byte* panels, const Offsets& offsets,
                   const checkpoint::Quantization& format, checkpoint::Rows rows, size_t width,
                   size_t shift, uint8_t* codes) const;
  // Copies whole bytes.
  void gather(const std::byte* panels, const Offsets& offsets, size_t row, size_t element_bytes,
              void* out) const;

  checkpoint::PanelLayout layout_;
  size_t columns_;
  DType type_;  // Of the values, or of the scales as they are stored.
  Offsets values_;
  Offsets scales_;
  Offsets zeros_;
  Offsets factors_;
  Offsets high_bits_;
  Offsets offsets_;
  Offsets sub_scales_;
  Offsets sub_offsets_;
};

}  // namespace isoline::artifact
