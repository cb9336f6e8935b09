#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/matrix.h"
#include "checkpoint/quantization.h"

namespace isoline::checkpoint {

struct Packing;

// Some rows or elements, in ascending order.
using Selection = std::shared_ptr<const std::vector<size_t>>;

// A named matrix of a checkpoint, read on demand. A vector is a matrix of one row. Copies are
// cheap, and any number of threads may read at once.
class Weight {
 public:
  // Fills `out` with whole stored rows, starting from element `first` in row-major order.
  using Reader = std::function<void(size_t first, std::span<std::byte> out)>;
  using CodeReader = std::function<QuantizedRows(Rows rows)>;

  Weight(std::string name, DType dtype, size_t rows, size_t columns, Reader reader)
      : name_(std::move(name)),
        dtype_(dtype),
        rows_(rows),
        columns_(columns),
        reader_(std::move(reader)) {}

  Weight(std::string name, Quantization format, size_t rows, size_t columns, CodeReader reader)
      : name_(std::move(name)),
        rows_(rows),
        columns_(columns),
        quantization_(std::move(format)),
        code_reader_(std::move(reader)) {}

  const std::string& name() const { return name_; }
  DType dtype() const { return dtype_; }  // A quantized weight's values are float32.
  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  const std::optional<Quantization>& quantization() const { return quantization_; }
  size_t bytes() const;
  // Such as "bfloat16" or "int4 in groups of 128".
  std::string format() const;

  // Resizes `out` to hold `count` rows as `dtype`, rounding them if that is not the stored type.
  void read_rows(size_t first, size_t count, DType dtype, std::vector<std::byte>& out) const;
  Matrix read_rows(size_t first, size_t count) const;
  // Some schemes store rows as columns, so reading many at once is much faster than one by one.
  Matrix read_rows(Rows rows) const;
  std::vector<float> read_all() const;

  // A view that reads nothing else. Its name says which rows it has, so no other view shares it.
  Weight select_rows(const Selection& rows) const;
  // A view of some elements of a vector.
  Weight select_elements(const Selection& elements) const;

  // With other values in some rows, and no longer quantized. A row that is named twice gets the
  // later ones.
  Weight with_rows(std::span<const size_t> rows, const Weight& values) const;

  Weight renamed(std::string name) const {
    Weight copy = *this;
    copy.name_ = std::move(name);
    return copy;
  }

  // A quantized weight stays as it is.
  Weight rounded_to(DType dtype) const;

  // Null unless it comes from a compiled model. A view of whole panels keeps it.
  const Packing* packing() const { return packing_.get(); }
  Weight packed_as(const Packing& packing) const;

  // Only if quantized.
  QuantizedRows read_codes(Rows rows) const { return code_reader_(rows); }

 private:
  Weight view_of(const Selection& rows) const;

  std::string name_;
  DType dtype_ = DType::kF32;
  size_t rows_;
  size_t columns_;
  Reader reader_;
  std::optional<Quantization> quantization_;
  CodeReader code_reader_;
  std::shared_ptr<const Packing> packing_;
};

// Whether two weights have the same shape and values. Reads both in full if they do.
bool same_values(const Weight& a, const Weight& b);

// A weight that is held in memory.
Weight weight_of(std::string name, Matrix values);

}  // namespace isoline::checkpoint
