#include "checkpoint/plain_weight.h"

#include <cstring>

#include "checkpoint/quant_configs/channel_table.h"

namespace isoline::checkpoint {
namespace {

// Reading one row of a transposed matrix costs nearly as much as reading all of it. Such matrices
// are small, so each thread keeps the last one that it read.
Weight::Reader transposing_reader(const StoredTensor& tensor) {
  const size_t element = size_of(*tensor.float_type());
  const size_t rows = tensor.shape[0];
  const auto table = std::make_shared<const ChannelTable>(ChannelTable{tensor, rows});
  return [table, rows, element](size_t first, std::span<std::byte> out) {
    thread_local std::weak_ptr<const ChannelTable> owner;
    thread_local std::vector<std::byte> bytes;
    if (owner.lock() != table) {
      bytes = table->read(consecutive_rows(0, rows)).bytes;
      owner = table;
    }
    std::memcpy(out.data(), &bytes[first * element], out.size());
  };
}

}  // namespace

Weight plain_weight(std::string name, const StoredTensor& tensor) {
  const DType dtype = *tensor.float_type();
  const size_t rows = tensor.shape.size() > 1 ? tensor.shape.front() : 1;
  const size_t columns = tensor.bytes / size_of(dtype) / rows;
  if (tensor.column_stride != 0 || tensor.row_step != 1) {
    return {std::move(name), dtype, rows, columns, transposing_reader(tensor)};
  }
  return {
      std::move(name), dtype, rows, columns,
      [file = tensor.file, offset = tensor.offset, dtype](size_t first, std::span<std::byte> out) {
        file->read(offset + first * size_of(dtype), out);
      }};
}

}  // namespace isoline::checkpoint
