#include "gguf/tensor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace isoline::gguf {

using checkpoint::QuantizedRows;
using checkpoint::Weight;

Tensor::Tensor(const checkpoint::StoredTensor& stored)
    : stored_(stored),
      type_(&tensor_type(stored.type)),
      rows_(stored.bytes / row_bytes()),
      columns_(stored.shape.back()),
      is_vector_(stored.shape.size() == 1) {}

Tensor Tensor::select(Order outputs) const {
  if (outputs.empty() || std::ranges::max(outputs) >= this->outputs())
    reject(fmt::format("has {} outputs, too few for the model's sizes", this->outputs()));
  const std::shared_ptr<const Order>& earlier = is_vector_ ? column_order_ : row_order_;
  for (size_t& index : outputs) index = earlier ? (*earlier)[index] : index;
  if (is_vector_ && type_->format) reject("must not be quantized");
  Tensor view = *this;
  (is_vector_ ? view.columns_ : view.rows_) = outputs.size();
  (is_vector_ ? view.column_order_ : view.row_order_) = std::make_shared<Order>(std::move(outputs));
  return view;
}

Tensor Tensor::slice(size_t first, size_t count) const {
  if (count == 0 || first > outputs() || count > outputs() - first)
    reject(fmt::format("has {} outputs, too few for the model's sizes", outputs()));
  if (is_vector_ || row_order_) return select(checkpoint::consecutive_rows(first, count));
  Tensor view = *this;
  view.first_row_ += first;
  view.rows_ = count;
  return view;
}

Tensor Tensor::unstack(size_t index, size_t count) const {
  if (stored_.shape.front() != count || is_vector_)
    reject(fmt::format("has the shape {}, which is no stack of {}",
                       checkpoint::to_string(stored_.shape), count));
  Tensor view = slice(index * (rows_ / count), rows_ / count);
  view.is_vector_ = stored_.shape.size() == 2;
  return view;
}

Tensor Tensor::with_columns(Order columns) const {
  if (columns.size() != columns_)
    reject(fmt::format("has {} columns, and the model's sizes give {}", columns_, columns.size()));
  Tensor view = *this;
  view.column_order_ = std::make_shared<Order>(std::move(columns));
  return view;
}

Tensor Tensor::with_values(std::function<float(float)> change) const {
  if (type_->format) reject("must not be quantized");
  Tensor view = *this;
  view.change_ = std::move(change);
  return view;
}

std::vector<uint8_t> Tensor::read_stored(checkpoint::Rows rows) const {
  const auto stored_row = [&](size_t i) {
    return first_row_ + (row_order_ ? (*row_order_)[rows[i]] : rows[i]);
  };
  const size_t size = row_bytes();
  std::vector<uint8_t> bytes(rows.size() * size);
  for (size_t begin = 0, end = 1; begin < rows.size(); begin = end++) {
    while (end < rows.size() && stored_row(end) == stored_row(end - 1) + 1) ++end;
    const auto run = std::span(bytes).subspan(begin * size, (end - begin) * size);
    stored_.file->read(stored_.offset + stored_row(begin) * size, std::as_writable_bytes(run));
  }
  return bytes;
}

void Tensor::read_plain(size_t first, std::span<std::byte> out) const {
  const size_t size = type_->block_bytes;
  if (!row_order_ && !column_order_ && !change_)
    return stored_.file->read(stored_.offset + first_row_ * row_bytes() + first * size, out);

  const size_t count = out.size() / (change_ ? sizeof(float) : size);
  std::vector<uint8_t> bytes =
      read_stored(checkpoint::consecutive_rows(first / columns_, count / columns_));
  if (column_order_) {
    const std::vector<uint8_t> stored = bytes;
    for (size_t i = 0; i < count; ++i) {
      const size_t source = i / columns_ * row_bytes() + (*column_order_)[i % columns_] * size;
      std::memcpy(&bytes[i * size], &stored[source], size);
    }
  }
  if (!change_) return void(std::memcpy(out.data(), bytes.data(), out.size()));
  std::vector<float> values(count);
  widen(type_->dtype, reinterpret_cast<const std::byte*>(bytes.data()), values);
  std::ranges::transform(values, values.begin(), change_);
  std::memcpy(out.data(), values.data(), out.size());
}

QuantizedRows Tensor::read_codes(checkpoint::Rows rows) const {
  const checkpoint::Quantization& format = *type_->format;
  const std::vector<uint8_t> stored = read_stored(rows);
  auto out = QuantizedRows::blank(format, rows.size(), columns_);
  const auto part_of = [&](std::vector<uint8_t>& all, size_t row) {
    return all.data() + all.size() / rows.size() * row;
  };
  std::vector<uint8_t> unordered(column_order_ ? columns_ : 0);
  for (size_t i = 0; i < rows.size(); ++i) {
    uint8_t* codes = part_of(out.codes, i);
    type_->split_row(&stored[i * row_bytes()], columns_ / type_->block_columns,
                     {column_order_ ? unordered.data() : codes, out.scales.row(i).data(),
                      format.has_offsets ? out.offsets.row(i).data() : nullptr,
                      part_of(out.sub_scales, i), part_of(out.sub_offsets, i)});
    for (size_t k = 0; k < unordered.size(); ++k) codes[k] = unordered[(*column_order_)[k]];
  }
  return out;
}

Weight Tensor::weight(std::string name) const {
  const auto self = std::make_shared<const Tensor>(*this);
  if (!type_->format) {
    return {std::move(name), change_ ? DType::kF32 : type_->dtype, rows_, columns_,
            Weight::Reader(std::bind_front(&Tensor::read_plain, self))};
  }
  // The codes move, and each stays in the group that it was stored in.
  checkpoint::Quantization format = *type_->format;
  if (column_order_) {
    std::vector<uint32_t> groups;
    for (const size_t column : *column_order_)
      groups.push_back(static_cast<uint32_t>(column / format.group));
    format.reordering = std::make_shared<std::vector<uint32_t>>(std::move(groups));
  }
  return {std::move(name), format, rows_, columns_,
          Weight::CodeReader(std::bind_front(&Tensor::read_codes, self))};
}

std::vector<float> Tensor::values(float fallback) const {
  constexpr size_t kMaxCount = size_t{1} << 16U;
  if (rows_ * columns_ > kMaxCount) reject(fmt::format("has more than {} values", kMaxCount));
  return stored_.file ? weight("").read_all() : std::vector(rows_ * columns_, fallback);
}

}  // namespace isoline::gguf
