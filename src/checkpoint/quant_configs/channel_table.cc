#include "checkpoint/quant_configs/channel_table.h"

#include <algorithm>
#include <cstring>

namespace isoline::checkpoint {
namespace {

void read_rows(const StoredTensor& tensor, size_t row_bytes, const std::vector<size_t>& rows,
               std::span<std::byte> out) {
  const size_t stride = tensor.row_step * row_bytes;
  for (size_t first = 0, end = 1; first < rows.size(); first = end++) {
    while (end < rows.size() && rows[end] == rows[end - 1] + 1) ++end;
    const std::span<std::byte> run = out.subspan(first * row_bytes, (end - first) * row_bytes);
    if (tensor.row_step == 1) {
      tensor.file->read(tensor.offset + rows[first] * stride, run);
      continue;
    }
    std::vector<std::byte> all((end - first - 1) * stride + row_bytes);
    tensor.file->read(tensor.offset + rows[first] * stride, all);
    for (size_t i = 0; i < end - first; ++i) {
      std::memcpy(&run[i * row_bytes], &all[i * stride], row_bytes);
    }
  }
}

template <size_t kElement>
void read_columns(const StoredTensor& tensor, size_t height, size_t width,
                  const std::vector<size_t>& columns, std::byte* out) {
  constexpr size_t kSlabRows = 32;        // Whole cache lines of the output at a time.
  constexpr size_t kSmallestSkip = 2048;  // Copying less than this is cheaper than another call.
  const size_t stride = width * kElement;
  const size_t span = (columns.back() - columns.front() + 1) * kElement;
  const bool skips = stride - span >= kSmallestSkip;
  const size_t slab_stride = skips ? span : stride;
  std::vector<std::byte> slab(kSlabRows * slab_stride);

  for (size_t top = 0; top < height; top += kSlabRows) {
    const size_t count = std::min(kSlabRows, height - top);
    const size_t start = tensor.offset + top * stride + columns.front() * kElement;
    for (size_t row = 0; row < (skips ? count : 1); ++row) {
      tensor.file->read(start + row * stride,
                        {&slab[row * span], skips ? span : (count - 1) * stride + span});
    }
    for (size_t i = 0; i < columns.size(); ++i) {
      const std::byte* from = &slab[(columns[i] - columns.front()) * kElement];
      std::byte* to = out + (i * height + top) * kElement;
      for (size_t row = 0; row < count; ++row) {
        std::memcpy(to + row * kElement, from + row * slab_stride, kElement);
      }
    }
  }
}

}  // namespace

ChannelTable::Selection ChannelTable::read(Rows channels) const {
  const size_t line_bytes = tensor.bytes / lines;
  Selection selection;
  std::vector<size_t> wanted;
  for (const size_t channel : channels) {
    const size_t line = channel / channels_per_line;
    if (wanted.empty() || wanted.back() != line) wanted.push_back(line);
    selection.offsets.push_back((wanted.size() - 1) * line_bytes);
  }
  selection.bytes.resize(wanted.size() * line_bytes);
  const bool is_turned = tensor.column_stride != 0;  // Its rows are the file's columns.
  if (!lines_are_columns && !is_turned) {
    read_rows(tensor, line_bytes, wanted, selection.bytes);
    return selection;
  }
  const size_t height = tensor.shape[is_turned ? 1 : 0];
  const size_t width = is_turned ? tensor.column_stride : tensor.shape[1];
  const size_t element = line_bytes / height;
  const auto read =
      element == 1 ? read_columns<1> : (element == 2 ? read_columns<2> : read_columns<4>);
  for (size_t& line : wanted) line *= tensor.row_step;
  read(tensor, height, width, wanted, selection.bytes.data());
  return selection;
}

}  // namespace isoline::checkpoint
