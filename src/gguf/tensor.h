#pragma once

#include <functional>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"
#include "gguf/tensor_types.h"

namespace isoline::gguf {

// For each index, the one at which it is stored.
using Order = std::vector<size_t>;

// A stored tensor as a matrix whose columns are its last axis; or a view of that, which undoes what
// the converter did. Nothing is read until its weight is.
class Tensor {
 public:
  explicit Tensor(const checkpoint::StoredTensor& stored);

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  const TensorType& type() const { return *type_; }
  [[noreturn]] void reject(std::string_view problem) const { stored_.reject(problem); }

  // These treat a matrix's rows and a vector's elements alike, as the outputs of a layer.
  size_t outputs() const { return is_vector_ ? columns_ : rows_; }
  Tensor select(Order outputs) const;
  Tensor slice(size_t first, size_t count) const;

  // Of `count` equal matrices or vectors along its first axis, the one at `index`.
  Tensor unstack(size_t index, size_t count) const;
  Tensor with_columns(Order columns) const;
  // Not for a quantized one.
  Tensor with_values(std::function<float(float)> change) const;

  checkpoint::Weight weight(std::string name) const;
  // At once. Without the file, each is `fallback`.
  std::vector<float> values(float fallback) const;

 private:
  size_t row_bytes() const {
    return stored_.shape.back() / type_->block_columns * type_->block_bytes;
  }
  std::vector<uint8_t> read_stored(checkpoint::Rows rows) const;
  void read_plain(size_t first, std::span<std::byte> out) const;
  checkpoint::QuantizedRows read_codes(checkpoint::Rows rows) const;

  checkpoint::StoredTensor stored_;
  const TensorType* type_;
  size_t rows_;
  size_t columns_;
  bool is_vector_;
  size_t first_row_ = 0;
  std::shared_ptr<const Order> row_order_;  // From the first row on. Null if they are in order.
  std::shared_ptr<const Order> column_order_;
  std::function<float(float)> change_;
};

// Of a norm to whose gains the converter has added 1.
inline Tensor lowered_gains(const Tensor& gains) {
  return gains.with_values([](float gain) { return gain - 1; });
}

}  // namespace isoline::gguf
