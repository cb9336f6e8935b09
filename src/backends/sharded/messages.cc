#include "backends/sharded/messages.h"

namespace isoline::backends::sharded {
namespace {

using collective::Reader;
using collective::Writer;
using graph::Weight;

void write_weight(const std::optional<Weight>& weight, Writer& out) {
  out.put(weight.has_value());
  if (!weight) return;
  std::vector<std::byte> stored;
  weight->read_rows(0, weight->rows(), weight->dtype(), stored);
  out.put_all(weight->name()).put(weight->dtype()).put(weight->rows()).put(weight->columns());
  out.put_all(stored);
}

std::optional<Weight> read_weight(Reader& in) {
  if (!in.get<bool>()) return std::nullopt;
  std::string name = in.get_text();
  const auto dtype = in.get<DType>();
  const auto rows = in.get<size_t>();
  const auto columns = in.get<size_t>();
  return Weight(std::move(name), dtype, rows, columns,
                [stored = in.get_all<std::byte>(), dtype](size_t first, std::span<std::byte> out) {
                  std::ranges::copy(stored.subspan(first * size_of(dtype), out.size()),
                                    out.begin());
                });
}

}  // namespace

void write_step(const Step& step, size_t feature_width, Writer& out) {
  out.put_all(step.tokens).put_all(step.outputs).put_all(step.copies).put_all(step.coordinates);
  out.put_all(step.image_rests).put(step.bucket.value_or(SIZE_MAX)).put(step.features.size());
  for (const float* features : step.features) {
    out.put_all(std::span(features, features != nullptr ? feature_width : 0));
  }
  out.put(step.chunks.size());
  for (const Chunk& chunk : step.chunks) {
    const auto* adapter = static_cast<const AdapterHandle*>(chunk.adapter);
    out.put(chunk.first_position).put(chunk.length).put_all(chunk.block_table).put_all(chunk.state);
    out.put(adapter != nullptr ? adapter->id : kNoAdapter).put(chunk.snapshots.size());
    for (const auto& [length, blocks] : chunk.snapshots) out.put(length).put_all(blocks);
  }
}

const Step& ReceivedStep::read(Reader& in, const Find& find) {
  in.get_all(step_.tokens);
  in.get_all(step_.outputs);
  in.get_all(step_.copies);
  in.get_all(step_.coordinates);
  in.get_all(step_.image_rests);
  const auto bucket = in.get<size_t>();
  step_.bucket = bucket != SIZE_MAX ? std::optional(bucket) : std::nullopt;
  step_.features.resize(in.get<size_t>());
  for (const float*& features : step_.features) {
    const std::span<const float> found = in.get_all<float>();
    features = found.empty() ? nullptr : found.data();
  }
  step_.chunks.resize(in.get<size_t>());
  snapshots_.resize(std::max(snapshots_.size(), step_.chunks.size()));
  for (size_t i = 0; i < step_.chunks.size(); ++i) {
    Chunk& chunk = step_.chunks[i];
    chunk.first_position = in.get<size_t>();
    chunk.length = in.get<size_t>();
    chunk.block_table = in.get_all<BlockId>();
    chunk.state = in.get_all<BlockId>();
    const auto adapter = in.get<AdapterId>();
    chunk.adapter = adapter != kNoAdapter ? find(adapter) : nullptr;
    snapshots_[i].resize(in.get<size_t>());
    for (auto& [length, blocks] : snapshots_[i]) {
      length = in.get<size_t>();
      in.get_all(blocks);
    }
    chunk.snapshots = snapshots_[i];
  }
  return step_;
}

void write_adapter(const graph::Adapter& adapter, Writer& out) {
  out.put(adapter.deltas.size());
  for (const auto& [name, delta] : adapter.deltas) {
    out.put_all(name);
    write_weight(delta.weight, out);
    write_weight(delta.bias, out);
    out.put(delta.low_rank.has_value());
    if (!delta.low_rank) continue;
    write_weight(delta.low_rank->down, out);
    write_weight(delta.low_rank->up, out);
    out.put(delta.low_rank->scale).put_all(delta.low_rank->gains);
  }
}

graph::Adapter read_adapter(Reader& in) {
  graph::Adapter adapter;
  for (auto left = in.get<size_t>(); left > 0; --left) {
    graph::LoraDelta& delta = adapter.deltas[in.get_text()];
    delta.weight = read_weight(in);
    delta.bias = read_weight(in);
    if (!in.get<bool>()) continue;
    const Weight down = read_weight(in).value();
    const Weight up = read_weight(in).value();
    const auto scale = in.get<float>();
    delta.low_rank = {down, up, scale};
    in.get_all(delta.low_rank->gains);
  }
  return adapter;
}

}  // namespace isoline::backends::sharded
