#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace isoline {

// Rows of floats that something else owns.
struct MatrixView {
  const float* data = nullptr;
  size_t rows = 0;
  size_t columns = 0;
  size_t stride = 0;

  std::span<const float> row(size_t index) const { return {data + index * stride, columns}; }
};

class Matrix {
 public:
  Matrix() = default;
  Matrix(size_t rows, size_t columns) : rows_(rows), columns_(columns), values_(rows * columns) {}

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  std::span<float> values() { return values_; }
  std::span<const float> values() const { return values_; }
  std::span<float> row(size_t index) { return values().subspan(index * columns_, columns_); }
  std::span<const float> row(size_t index) const { return view().row(index); }
  MatrixView view() const { return {values_.data(), rows_, columns_, columns_}; }

  void append(std::span<const float> row) {
    columns_ = row.size();
    values_.insert(values_.end(), row.begin(), row.end());
    ++rows_;
  }

 private:
  size_t rows_ = 0;
  size_t columns_ = 0;
  std::vector<float> values_;
};

inline Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.columns(), matrix.rows());
  for (size_t row = 0; row < matrix.rows(); ++row) {
    for (size_t column = 0; column < matrix.columns(); ++column)
      result.row(column)[row] = matrix.row(row)[column];
  }
  return result;
}

}  // namespace isoline
