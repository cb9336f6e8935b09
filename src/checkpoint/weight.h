#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/matrix.h"

namespace isoline::checkpoint {

// A named matrix of a checkpoint, read on demand. A vector is a matrix of one row. Copies are
// cheap, and any number of threads may read at once.
class Weight {
 public:
  // Fills `out` with stored elements, starting from element `first` in row-major order.
  using Reader = std::function<void(size_t first, std::span<std::byte> out)>;

  Weight(std::string name, DType dtype, size_t rows, size_t columns, Reader reader)
      : name_(std::move(name)),
        dtype_(dtype),
        rows_(rows),
        columns_(columns),
        reader_(std::move(reader)) {}

  const std::string& name() const { return name_; }
  DType dtype() const { return dtype_; }
  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  size_t bytes() const { return rows_ * columns_ * size_of(dtype_); }

  // Resizes `out` to hold `count` rows as `dtype`, rounding them if that is not the stored type.
  void read_rows(size_t first, size_t count, DType dtype, std::vector<std::byte>& out) const;
  Matrix read_rows(size_t first, size_t count) const;
  std::vector<float> read_all() const;

 private:
  std::string name_;
  DType dtype_;
  size_t rows_;
  size_t columns_;
  Reader reader_;
};

// Whether two weights have the same shape and values. Reads both in full if they do.
bool same_values(const Weight& a, const Weight& b);

// Random values that depend on the name alone. A matrix has unit gain; a vector lies around one.
Weight random_weight(std::string name, DType dtype, size_t rows, size_t columns);

}  // namespace isoline::checkpoint
