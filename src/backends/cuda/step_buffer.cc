#include "backends/cuda/step_buffer.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda/byte_writer.h"

namespace isoline::backends::cuda {

StepBuffer::StepBuffer(const Program& program, const Stream& stream)
    : stream_(stream),
      group_(program.queries_per_key()),
      tile_rows_(program.precision().uses_mma ? kMmaAttentionRows : kFmaAttentionRows),
      device_(stream, GrowingBuffer::Place::kDevice),
      staging_{GrowingBuffer(stream, GrowingBuffer::Place::kPinned),
               GrowingBuffer(stream, GrowingBuffer::Place::kPinned)},
      copied_{stream.make_event(), stream.make_event()} {}

// A chunk of one tile, as in decoding, is split over its segments so that all SMs read its keys.
void StepBuffer::add_tiles(const Chunk& chunk, QueryTile tile, size_t& partial_rows) {
  const size_t rows = chunk.length * group_;
  const size_t segments = ceil_div(chunk.first_position + chunk.length, kSegmentKeys);
  if (rows > 0 && rows <= tile_rows_ && segments > 1 &&
      partial_rows + rows * segments <= kMaxPartialRows) {
    tile.rows = u32(rows);
    tile.first_partial = u32(std::exchange(partial_rows, partial_rows + rows * segments));
    merges_.push_back(tile);
    for (tile.segment = 0; tile.segment < segments; ++tile.segment) tiles_.push_back(tile);
    return;
  }
  // The last rows see the most keys, so they start first.
  for (size_t i = ceil_div(rows, tile_rows_); i-- > 0;) {
    tile.first_row = u32(i * tile_rows_);
    tile.rows = u32(std::min(tile_rows_, rows - i * tile_rows_));
    tiles_.push_back(tile);
  }
}

Bucket StepBuffer::upload(const Step& step, bool may_split) {
  std::vector<TokenInfo> tokens(step.tokens.size());
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
    const size_t slot =
        chunk.block_table[position / kBlockTokens] * kBlockTokens + position % kBlockTokens;
    tokens[row] = {step.tokens[row], u32(position), u32(slot)};
  });
  for (const auto [row, sample] : step.pending) tokens[row].token = ~static_cast<int32_t>(sample);

  tiles_.clear();
  merges_.clear();
  std::vector<BlockId> tables;
  size_t partial_rows = may_split ? 0 : kMaxPartialRows;
  for (size_t row = 0; const Chunk& chunk : step.chunks) {
    add_tiles(chunk, {u32(row), u32(chunk.first_position), u32(tables.size())}, partial_rows);
    const auto used =
        chunk.block_table.first(ceil_div(chunk.first_position + chunk.length, kBlockTokens));
    tables.insert(tables.end(), used.begin(), used.end());
    row += chunk.length;
  }

  std::vector<std::byte> bytes(sizeof(StepHeader));
  const StepHeader header{
      .tokens = u32(tokens.size()),
      .outputs = u32(step.outputs.size()),
      .tiles = u32(tiles_.size()),
      .merges = u32(merges_.size()),
      .tokens_at = append_array(bytes, tokens),
      .outputs_at =
          append_array(bytes, std::vector<uint32_t>(step.outputs.begin(), step.outputs.end())),
      .tiles_at = append_array(bytes, tiles_),
      .merges_at = append_array(bytes, merges_),
      .block_tables_at = append_array(bytes, tables)};
  std::memcpy(bytes.data(), &header, sizeof header);

  const size_t turn = uploads_++ % staging_.size();
  stream_.wait(copied_[turn]);
  std::byte* staged = staging_[turn].reserve(bytes.size());
  std::ranges::copy(bytes, staged);
  stream_.upload(device_.reserve(bytes.size()), {staged, bytes.size()});
  stream_.record(copied_[turn]);

  constexpr size_t kLongestGrid = 65'535;  // Blocks go round until they have taken all tiles.
  return {.step = reinterpret_cast<const StepHeader*>(device_.data()),
          .tokens = tokens.size(),
          .outputs = step.outputs.size(),
          .tiles = std::min(tiles_.size(), kLongestGrid),
          .merges = merges_.size()};
}

}  // namespace isoline::backends::cuda
