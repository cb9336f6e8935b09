#include "backends/cuda/device_adapter.h"

#include <algorithm>
#include <cstring>

namespace isoline::backends::cuda {
namespace {

Rows upload_matrix(const graph::Weight& weight, DType type, bool transposes, Allocator& memory) {
  const size_t size = size_of(type);
  const size_t rows = transposes ? weight.columns() : weight.rows();
  const size_t stride = round_up(transposes ? weight.rows() : weight.columns(), 4) * size;
  std::byte* data = memory.allocate(rows * stride);
  memory.defer(1, [=, stream = memory.stream()](size_t /*part*/) {
    std::vector<std::byte> stored;
    weight.read_rows(0, weight.rows(), type, stored);
    std::vector<std::byte> bytes(rows * stride);
    const size_t run = transposes ? 1 : weight.columns();
    for (size_t i = 0; i < stored.size() / size; i += run) {
      const size_t row = i / weight.columns();
      const size_t to = transposes ? i % weight.columns() * stride + row * size : row * stride;
      std::memcpy(&bytes[to], &stored[i * size], run * size);
    }
    stream->upload(data, bytes);
  });
  return {data, u32(stride), type};
}

const float* upload_vector(const std::vector<float>& values, Allocator& memory) {
  return memory.constant(values.size(), [&] { return values; });
}

}  // namespace

DeviceAdapter::DeviceAdapter(const Program& program, const graph::Adapter& adapter)
    : program_(program),
      rank_(adapter.rank()),
      stream_(program.site().stream->gpu()),
      memory_(&stream_) {
  for (const graph::Group& group : program.groups()) {
    const auto is_changed = [&](const graph::Node* node) { return adapter.affects(*node); };
    changes_.push_back(std::ranges::any_of(group.nodes, is_changed));
    const Backend* host = program.host_backend(group);
    if (host != nullptr && changes_.back()) on_host_[&group] = host->load(adapter);
  }
  memory_.reserve(Allocator::count([&](Allocator& counter) { pack(adapter, counter); }));
  pack(adapter, memory_);
  ThreadPool alone(1);
  memory_.fill_deferred(alone);
  stream_.wait();
}

void DeviceAdapter::pack(const graph::Adapter& adapter, Allocator& memory) {
  matrices_.clear();
  replacements_.clear();
  std::vector<Delta> deltas(program_.graph().values.size());
  for (size_t i = 0; i < changes_.size(); ++i) {
    const graph::Group& group = program_.groups()[i];
    if (!changes_[i] || on_host_.contains(&group)) continue;
    pack_together(adapter, group.nodes, memory, deltas);
    for (size_t expert = 0; expert < experts_of(group.nodes[0]->op).size(); ++expert) {
      pack_together(adapter, group.projections_of(expert), memory, deltas);
    }
    for (const graph::Node* node : group.nodes) pack_replacements(adapter, *node, memory);
  }
  deltas_ = memory.constant(deltas.size(), [&] { return deltas; });
}

// The CPU stacks these nodes' down projections, and its order of sums follows their common type.
void DeviceAdapter::pack_together(const graph::Adapter& adapter,
                                  const std::vector<const graph::Node*>& nodes, Allocator& memory,
                                  std::vector<Delta>& deltas) const {
  const Rounding& rounding = program_.precision().rounding;
  const auto type_of = [&](const graph::Weight& weight) {
    return rounding.lora_weights().value_or(weight.dtype());
  };
  const bool all_are_bf16 = std::ranges::all_of(nodes, [&](const graph::Node* node) {
    const graph::LoraDelta* given = adapter.find(*node);
    return given == nullptr || !given->low_rank || type_of(given->low_rank->down) == DType::kBf16;
  });
  for (const graph::Node* node : nodes) {
    const graph::LoraDelta* given = adapter.find(*node);
    if (given == nullptr) continue;
    Delta& delta = deltas[node->output];
    if (node->as<graph::Norm>() != nullptr) {
      const auto norm = std::get<graph::Norm>(adapter.apply(*node));
      delta.gains = upload_vector(norm.gains(), memory);
      delta.bias = upload_vector(norm.biases(), memory);
      continue;
    }
    if (given->bias) delta.bias = upload_vector(given->bias->read_all(), memory);
    if (given->weight && node->as<graph::Embedding>() != nullptr) {
      const DType type = rounding.weights.value_or(given->weight->dtype());
      delta.table = upload_matrix(*given->weight, type, /*transposes=*/false, memory);
    }
    if (!given->low_rank) continue;
    const auto& [down, up, scale, gains] = *given->low_rank;
    delta.down = upload_matrix(down, type_of(down), /*transposes=*/false, memory);
    delta.up = upload_matrix(up, type_of(up), /*transposes=*/true, memory);
    delta.rank = u32(up.columns());
    delta.scale = scale;
    delta.down_odd_first = all_are_bf16 ? 1 : 0;
    delta.up_odd_first = type_of(up) == DType::kBf16 ? 1 : 0;
    delta.gains = upload_vector(gains, memory);
  }
}

void DeviceAdapter::pack_replacements(const graph::Adapter& adapter, const graph::Node& node,
                                      Allocator& memory) {
  Matrices matrices;
  for (const graph::Node& each : linears_of(node)) {
    const graph::LoraDelta* given = adapter.find(each);
    const bool replaces = given != nullptr && given->weight && each.as<graph::Linear>() != nullptr;
    matrices.push_back(
        replaces ? &matrices_.emplace_back(*given->weight, program_.precision(), memory) : nullptr);
  }
  for (const size_t expert : one_of_each_format(matrices)) {
    replacements_[&node].push_back(
        {matrices[expert]->layout, make_bank(matrices, matrices, expert, memory)});
  }
}

std::span<const DeviceAdapter::Replacement> DeviceAdapter::replacements(
    const graph::Node& node) const {
  const auto found = replacements_.find(&node);
  return found != replacements_.end() ? found->second : std::span<const Replacement>();
}

const LoadedAdapter* DeviceAdapter::on_host(const graph::Group& group) const {
  const auto found = on_host_.find(&group);
  return found != on_host_.end() ? found->second.get() : nullptr;
}

}  // namespace isoline::backends::cuda
