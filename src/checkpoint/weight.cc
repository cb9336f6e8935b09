#include "checkpoint/weight.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "checkpoint/packing.h"

namespace isoline::checkpoint {

size_t Weight::bytes() const {
  return rows_ * (quantization_ ? quantization_->row_bytes(columns_) : columns_ * size_of(dtype_));
}

std::string Weight::format() const {
  return quantization_ ? quantization_->describe(columns_) : std::string(name_of(dtype_));
}

void Weight::read_rows(size_t first, size_t count, DType dtype, std::vector<std::byte>& out) const {
  out.resize(count * columns_ * size_of(dtype));
  if (dtype == dtype_ && !quantization_) {
    reader_(first * columns_, out);
  } else {
    narrow(read_rows(first, count).values(), dtype, out.data());
  }
}

Matrix Weight::read_rows(size_t first, size_t count) const {
  if (quantization_) return read_rows(consecutive_rows(first, count));
  std::vector<std::byte> stored(count * columns_ * size_of(dtype_));
  reader_(first * columns_, stored);
  Matrix matrix(count, columns_);
  widen(dtype_, stored.data(), matrix.values());
  return matrix;
}

Matrix Weight::read_rows(Rows rows) const {
  if (quantization_) return dequantize(*quantization_, read_codes(rows));
  Matrix matrix(rows.size(), columns_);
  std::vector<std::byte> stored(columns_ * size_of(dtype_));
  for (size_t i = 0; i < rows.size(); ++i) {
    reader_(rows[i] * columns_, stored);
    widen(dtype_, stored.data(), matrix.row(i));
  }
  return matrix;
}

std::vector<float> Weight::read_all() const {
  const Matrix matrix = read_rows(0, rows_);
  return {matrix.values().begin(), matrix.values().end()};
}

Weight Weight::with_rows(std::span<const size_t> rows, const Weight& values) const {
  const DType dtype = values.dtype() == dtype_ ? dtype_ : DType::kF32;
  const auto sources = std::make_shared<std::map<size_t, size_t>>();
  for (size_t i = 0; i < rows.size(); ++i) (*sources)[rows[i]] = i;
  const auto read = [base = *this, values, sources, dtype](size_t first, std::span<std::byte> out) {
    const size_t row_bytes = base.columns() * size_of(dtype);
    const size_t top = first / base.columns();
    const size_t count = out.size() / row_bytes;
    std::vector<std::byte> bytes;
    base.read_rows(top, count, dtype, bytes);
    std::ranges::copy(bytes, out.begin());
    for (auto source = sources->lower_bound(top); source != sources->lower_bound(top + count);
         ++source) {
      values.read_rows(source->second, 1, dtype, bytes);
      std::ranges::copy(bytes, &out[(source->first - top) * row_bytes]);
    }
  };
  return {values.name(), dtype, rows_, columns_, read};
}

Weight Weight::rounded_to(DType dtype) const {
  if (quantization_ || dtype == dtype_) return *this;
  return {name_, dtype, rows_, columns_,
          [whole = *this, dtype](size_t first, std::span<std::byte> out) {
            const size_t count = out.size() / size_of(dtype) / whole.columns();
            narrow(whole.read_rows(first / whole.columns(), count).values(), dtype, out.data());
          }};
}

Weight Weight::packed_as(const Packing& packing) const {
  Weight weight = *this;
  weight.packing_ = std::make_shared<const Packing>(packing);
  return weight;
}

Weight Weight::select_rows(const Selection& rows) const {
  if (rows->size() == rows_) return *this;
  Weight view = view_of(rows);
  if (!packing_) return view;
  const size_t panel = packing_->layout->panel_rows;
  const size_t end = rows->back() + 1;
  if (end - rows->front() != rows->size() || rows->front() % panel != 0 ||
      (end % panel != 0 && end != rows_)) {
    return view;
  }
  Packing part = *packing_;
  part.data += rows->front() / panel * part.layout->panel_bytes;
  return view.packed_as(part);
}

Weight Weight::view_of(const Selection& rows) const {
  size_t hash = 0;
  for (const size_t row : *rows) hash = 31 * hash + row + 1;
  std::string name =
      fmt::format("{}[{} rows from {}, {:x}]", name_, rows->size(), rows->front(), hash);
  if (quantization_) {
    return {std::move(name), *quantization_, rows->size(), columns_,
            [read = code_reader_, rows](Rows own) {
              std::vector<size_t> stored;
              for (const size_t row : own) stored.push_back((*rows)[row]);
              return read(stored);
            }};
  }
  const size_t row_bytes = columns_ * size_of(dtype_);
  return {
      std::move(name), dtype_, rows->size(), columns_,
      [read = reader_, rows, row_bytes, width = columns_](size_t first, std::span<std::byte> out) {
        const auto stored = std::span(*rows).subspan(first / width, out.size() / row_bytes);
        for (size_t begin = 0, end = 1; begin < stored.size(); begin = end++) {
          while (end < stored.size() && stored[end] == stored[end - 1] + 1) ++end;
          read(stored[begin] * width, out.subspan(begin * row_bytes, (end - begin) * row_bytes));
        }
      }};
}

Weight Weight::select_elements(const Selection& elements) const {
  return {name_, dtype_, 1, elements->size(),
          [whole = *this, elements](size_t /*first*/, std::span<std::byte> out) {
            const size_t size = size_of(whole.dtype());
            std::vector<std::byte> stored;
            whole.read_rows(0, 1, whole.dtype(), stored);
            for (size_t i = 0; i < elements->size(); ++i) {
              std::memcpy(&out[i * size], &stored[(*elements)[i] * size], size);
            }
          }};
}

bool same_values(const Weight& a, const Weight& b) {
  constexpr size_t kRowsCompared = 64;
  if (a.rows() != b.rows() || a.columns() != b.columns()) return false;
  const DType common = a.dtype() == b.dtype() ? a.dtype() : DType::kF32;
  std::vector<std::byte> from_a;
  std::vector<std::byte> from_b;
  for (size_t row = 0; row < a.rows(); row += kRowsCompared) {
    const size_t count = std::min(kRowsCompared, a.rows() - row);
    a.read_rows(row, count, common, from_a);
    b.read_rows(row, count, common, from_b);
    if (std::memcmp(from_a.data(), from_b.data(), from_a.size()) != 0) return false;
  }
  return true;
}

Weight weight_of(std::string name, Matrix values) {
  const auto held = std::make_shared<const Matrix>(std::move(values));
  return {std::move(name), DType::kF32, held->rows(), held->columns(),
          [held](size_t first, std::span<std::byte> out) {
            std::memcpy(out.data(), &held->values()[first], out.size());
          }};
}

}  // namespace isoline::checkpoint
