#include "backends/cuda/step_buffer.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda/byte_writer.h"
#include "backends/cuda/device_adapter.h"
#include "backends/cuda/kernels/matmul_args.h"

namespace isoline::backends::cuda {
namespace {

std::vector<TokenInfo> describe_tokens(const Step& step) {
  std::vector<TokenInfo> tokens(step.tokens.size());
  for_each_token(step, [&](size_t row, const Chunk& /*chunk*/, size_t position) {
    const auto along = [&](size_t axis) { return u32(step.coordinate(row, axis, position)); };
    tokens[row] = {step.tokens[row],
                   step.features_of(row) != nullptr ? 1U : 0U,
                   {along(0), along(1), along(2)},
                   u32(step.rest_of_image(row))};
  });
  for (const auto [row, sample] : step.pending) tokens[row].token = ~static_cast<int32_t>(sample);
  return tokens;
}

std::vector<uint32_t> slots_of(const Step& step, size_t groups) {
  std::vector<uint32_t> slots(step.tokens.size() * groups);
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
    for (size_t group = 0; group < groups; ++group) {
      slots[row * groups + group] =
          u32(chunk.block_at(position, group, groups) * kBlockTokens + position % kBlockTokens);
    }
  });
  return slots;
}

std::array<std::vector<AdapterRun>, 2> runs_of(const Step& step) {
  std::array<std::vector<AdapterRun>, 2> runs;
  if (std::ranges::none_of(step.chunks, &Chunk::adapter)) return runs;
  auto output = step.outputs.begin();
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t /*position*/) {
    const auto* adapter = static_cast<const DeviceAdapter*>(chunk.adapter);
    const auto extend = [&](std::vector<AdapterRun>& all) {
      if (all.empty() || all.back().adapter != adapter) {
        all.push_back({{all.empty() ? 0 : all.back().rows.end(), 0}, adapter});
      }
      ++all.back().rows.count;
    };
    extend(runs[0]);
    for (; output != step.outputs.end() && *output == row; ++output) extend(runs[1]);
  });
  return runs;
}

std::vector<const Delta*> by_row(const std::vector<AdapterRun>& runs) {
  std::vector<const Delta*> all;
  for (const auto& [rows, adapter] : runs) {
    all.resize(rows.end(), adapter != nullptr ? adapter->deltas() : nullptr);
  }
  return all;
}

std::vector<LoraSpan> spans_of(const std::vector<AdapterRun>& runs) {
  std::vector<LoraSpan> all;
  for (const auto& [rows, adapter] : runs) {
    const size_t most = lora_rows_for(runs.back().rows.end());
    for (size_t first = rows.first; first < rows.end(); first += most) {
      all.push_back({u32(first), u32(std::min(most, rows.end() - first)),
                     adapter != nullptr ? adapter->deltas() : nullptr});
    }
  }
  return all;
}

}  // namespace

StepBuffer::StepBuffer(const Program& program)
    : program_(program),
      stream_(*program.site().stream),
      device_(stream_, GrowingBuffer::Place::kDevice),
      reduced_(stream_, GrowingBuffer::Place::kDevice),
      staging_{GrowingBuffer(stream_, GrowingBuffer::Place::kPinned),
               GrowingBuffer(stream_, GrowingBuffer::Place::kPinned)},
      copied_{stream_.make_event(), stream_.make_event()} {}

uint32_t StepBuffer::add_table(std::span<const BlockId> blocks) {
  tables_.insert(tables_.end(), blocks.begin(), blocks.end());
  return u32(tables_.size() - blocks.size());
}

// A chunk of one token or one tile is split over its segments, so that all SMs read its keys.
void StepBuffer::Tiles::add(const Chunk& chunk, QueryTile tile) {
  const size_t rows = chunk.length * tiling.rows_per_token;
  const size_t segments = ceil_div(chunk.end(), kSegmentKeys);
  const bool is_short =
      (rows <= std::min<size_t>(tiling.rows_per_tile, kMmaAttentionRows) || chunk.length == 1) &&
      partial_rows + rows * segments <= kMaxPartialRows;
  const bool decodes = is_short && tiling.rows_per_tile == kPrefillTileRows;
  const size_t tile_rows = decodes ? kDecodeAttentionRows : tiling.rows_per_tile;
  std::vector<QueryTile>& all = decodes ? decode : general;
  // The last rows see the most keys, so they start first.
  for (size_t i = ceil_div(rows, tile_rows); i-- > 0;) {
    tile.first_row = u32(i * tile_rows);
    tile.rows = u32(std::min(tile_rows, rows - i * tile_rows));
    if (!is_short || segments == 1) {
      all.push_back(tile);
      continue;
    }
    tile.first_partial = u32(std::exchange(partial_rows, partial_rows + tile.rows * segments));
    tile.split = splits++;
    for (tile.segment = 0; tile.segment < segments; ++tile.segment) all.push_back(tile);
  }
}

// Only the kernels on the tensor cores have a use for it.
bool StepBuffer::only_decodes() const {
  return std::ranges::all_of(tiles_, [&](const Tiles& each) {
    return each.tiling.rows_per_tile != kPrefillTileRows ||
           (each.general.empty() && std::ranges::none_of(each.decode, &QueryTile::first_row));
  });
}

void StepBuffer::add_stops(const Chunk& chunk, size_t first_token) {
  chunks_.push_back({u32(first_token), chunk.first_position == 0 ? 1U : 0U, u32(stops_.size()),
                     u32(chunk.snapshots.size() + 1)});
  for (const Snapshot& snapshot : chunk.snapshots) {
    stops_.push_back({u32(snapshot.length - chunk.first_position), add_table(snapshot.blocks)});
  }
  stops_.push_back({u32(chunk.length), add_table(chunk.state)});
}

void StepBuffer::describe_chunks(const Step& step, bool may_split) {
  tiles_.clear();
  for (const Tiling& tiling : program_.tilings()) {
    tiles_.push_back({tiling, may_split ? 0 : kMaxPartialRows});
  }
  chunks_.clear();
  stops_.clear();
  tables_.clear();
  for (size_t row = 0; const Chunk& chunk : step.chunks) {
    const size_t end = chunk.first_position + chunk.length;
    const size_t entries = ceil_div(end, kBlockTokens) * program_.graph().cache_groups.size();
    const uint32_t table = add_table(chunk.block_table.first(entries));
    for (Tiles& each : tiles_)
      each.add(chunk, {u32(row), u32(chunk.first_position), u32(end - 1), table});
    if (!program_.graph().states.empty()) add_stops(chunk, row);
    row += chunk.length;
  }
}

// Rows that lie one after another on the host too go in one copy.
void StepBuffer::upload_features(const Step& step) const {
  const Rows& to = program_.features();
  const size_t width = to.stride / sizeof(float);
  for (size_t first = 0, end = 1; first < step.features.size(); first = end++) {
    const float* from = step.features[first];
    if (from == nullptr) continue;
    while (end < step.features.size() && step.features[end] == step.features[end - 1] + width)
      ++end;
    stream_.upload(shifted(to, first).data, std::as_bytes(std::span(from, (end - first) * width)));
  }
}

Bucket StepBuffer::upload(const Step& step, bool may_split) {
  constexpr size_t kLongestGrid = 65'535;  // Blocks go round until they have taken all tiles.
  describe_chunks(step, may_split);
  upload_features(step);
  Bucket bucket{.tokens = step.tokens.size(),
                .outputs = step.outputs.size(),
                .chunks = chunks_.size(),
                .only_decodes = only_decodes(),
                .adapters = runs_of(step)};

  std::vector<std::byte> bytes(sizeof(StepHeader));
  StepHeader header{
      .tokens{u32(bucket.tokens)},
      .outputs{u32(bucket.outputs)},
      .chunks = u32(chunks_.size()),
      .tokens_at = append_array(bytes, describe_tokens(step)),
      .outputs_at =
          append_array(bytes, std::vector<uint32_t>(step.outputs.begin(), step.outputs.end())),
      .chunks_at = append_array(bytes, chunks_),
      .stops_at = append_array(bytes, stops_),
      .block_tables_at = append_array(bytes, tables_),
      .slots_at = append_array(bytes, slots_of(step, program_.graph().cache_groups.size()))};
  const auto add_tiles = [&](uint32_t list, const std::vector<QueryTile>& all) {
    header.tiles[list] = u32(all.size());
    header.tiles_at[list] = append_array(bytes, all);
    bucket.tiles[list] = std::min(all.size(), kLongestGrid);
  };
  for (uint32_t i = 0; i < tiles_.size(); ++i) {
    add_tiles(tile_list(i, TileKind::kGeneral), tiles_[i].general);
    add_tiles(tile_list(i, TileKind::kDecode), tiles_[i].decode);
  }
  std::array<uint32_t, 2> adapters_at{};
  std::array<uint32_t, 2> spans_at{};
  for (size_t axis = 0; axis < 2; ++axis) {
    const std::vector<LoraSpan> spans = spans_of(bucket.adapters[axis]);
    bucket.lora_spans[axis] = spans.size();
    adapters_at[axis] = append_array(bytes, by_row(bucket.adapters[axis]));
    spans_at[axis] = append_array(bytes, spans);
  }
  std::byte* device = device_.reserve(bytes.size());
  bucket.step = reinterpret_cast<const StepHeader*>(device);
  if (!bucket.adapters[0].empty()) {
    for (size_t axis = 0; StepRows * rows : {&header.tokens, &header.outputs}) {
      rows->span_count = u32(bucket.lora_spans[axis]);
      rows->adapters = reinterpret_cast<const Delta* const*>(device + adapters_at[axis]);
      rows->spans = reinterpret_cast<const LoraSpan*>(device + spans_at[axis++]);
    }
    for (const auto& [rows, adapter] : bucket.adapters[0]) {
      if (adapter != nullptr) header.rank = std::max(header.rank, u32(adapter->rank()));
    }
    const size_t floats =
        bucket.tokens * program_.largest_top_k() * kMaxLoraProjections * header.rank;
    header.reduced = reinterpret_cast<float*>(reduced_.reserve(floats * sizeof(float)));
  }
  std::memcpy(bytes.data(), &header, sizeof header);

  const size_t turn = uploads_++ % staging_.size();
  stream_.wait(copied_[turn]);
  std::byte* staged = staging_[turn].reserve(bytes.size());
  std::ranges::copy(bytes, staged);
  stream_.upload(device, {staged, bytes.size()});
  stream_.record(copied_[turn]);
  return bucket;
}

}  // namespace isoline::backends::cuda
