#include "backends/cuda/program.h"

#include "graph/select_early.h"

namespace isoline::backends::cuda {
namespace {

static_assert(kCacheBlockTokens == kBlockTokens);
static_assert(kNoIndex == QuantBlocks::kPadding);

// Rows start on a line of the L2 cache.
uint32_t stride_for(size_t width, DType type) {
  return u32(round_up(round_up(width, kColumnUnit) * size_of(type), 128));
}

size_t cache_row_bytes(const graph::KvCache& cache, DType type) {
  return round_up(cache.head_size, kColumnUnit) * size_of(type);
}

// Null for an op that has kernels.
const char* missing_feature(const graph::Op& op) {
  using namespace graph;
  if (is_one_of<TopKRouter, Dispatch, Combine>(op)) return "mixtures of experts";
  if (is_one_of<Convolution, GatedDelta>(op)) return "Gated DeltaNet";
  if (is_one_of<Input, Inject, PatchMerge, Concat>(op)) return "images, video or an MTP head";
  if (is_one_of<AllGather>(op)) return "several ranks";
  return nullptr;
}

}  // namespace

void refuse(std::string_view feature, const graph::Node* node) {
  fail("the CUDA backend does not run {} yet{}; use --device cpu", feature,
       node != nullptr ? fmt::format(" ({} at {})", graph::name_of(node->op), node->name) : "");
}

Program::Program(const graph::Graph& graph, const Precision& precision, const Capacity& capacity,
                 const Stream* stream, size_t scratch_bytes, ThreadPool& pool)
    : graph_(graph::select_early(graph)),
      groups_(graph::fuse(graph_)),
      precision_(precision),
      capacity_(capacity),
      pool_(pool),
      weights_(stream),
      workspace_(stream),
      scratch_(workspace_.allocate(scratch_bytes)),
      sampled_tokens_(
          reinterpret_cast<int32_t*>(workspace_.allocate(capacity.outputs * sizeof(int32_t)))) {
  for (const graph::Node& node : graph_.nodes) {
    if (const char* feature = missing_feature(node.op)) refuse(feature, &node);
    const auto* attention = node.as<graph::Attention>();
    if (attention == nullptr) continue;
    // All layers share one list of query tiles.
    const size_t group = attention->heads / graph_.caches[attention->cache].heads;
    if (queries_per_key_ == 0) queries_per_key_ = group;
    if (group != queries_per_key_) refuse("layers that group their heads differently", &node);
  }
  plan_activations();
  plan_cache();
  for (const graph::Group& group : groups_) launchers_.push_back(lower(group));
}

Footprint Program::footprint() const {
  return {.weights = weights_.bytes(),
          .workspace = workspace_.bytes() - capacity_.blocks * block_bytes_ + scratch_needed_,
          .per_block = std::max<size_t>(block_bytes_, 1)};
}

size_t Program::most_rows(graph::ValueId value) const {
  return graph_.values[value].axis == graph::Axis::kTokens ? capacity_.tokens : capacity_.outputs;
}

// A value that only feeds matmuls is stored rounded, ready for them.
void Program::plan_activations() {
  const auto readers = graph::readers_of(graph_);
  const std::map<graph::ValueId, size_t> buffer_of = graph::assign_buffers(graph_, groups_);
  values_.resize(graph_.values.size());
  std::vector<size_t> sizes;
  for (const auto& [id, buffer] : buffer_of) {
    if (graph::only_feeds_matmuls(id, readers[id])) values_[id] = precision_.operand_format();
    values_[id].stride = stride_for(graph_.values[id].width, values_[id].type);
    sizes.resize(std::max(sizes.size(), buffer + 1));
    sizes[buffer] = std::max(sizes[buffer], most_rows(id) * values_[id].stride);
  }
  std::vector<std::byte*> buffers;
  buffers.reserve(sizes.size());
  for (const size_t size : sizes) buffers.push_back(workspace_.allocate(size));
  for (const auto& [id, buffer] : buffer_of) values_[id].data = buffers[buffer];

  sampler_memory_ = values_[graph_.logits];
  sampler_memory_.data = workspace_.allocate(capacity_.outputs * sampler_memory_.stride);
}

void Program::plan_cache() {
  for (const graph::KvCache& cache : graph_.caches) {
    layer_offsets_.push_back(block_bytes_);
    block_bytes_ +=
        2 * cache.heads * kBlockTokens * cache_row_bytes(cache, precision_.rounding.cache);
  }
  cache_ = workspace_.allocate(capacity_.blocks * block_bytes_);
}

CacheLayer Program::cache_layer(size_t index) const {
  const DType type = precision_.rounding.cache;
  return {cache_ != nullptr ? cache_ + layer_offsets_[index] : nullptr, block_bytes_,
          u32(cache_row_bytes(graph_.caches[index], type)), type};
}

GroupLaunchers Program::lower(const graph::Group& group) {
  using enum graph::Group::Pattern;
  scratch_used_ = 0;
  GroupLaunchers out;
  if (group.pattern == kAttention) {
    lower_attention(group, *this, out);
  } else if (group.pattern == kSingle) {
    lower_row_op(*group.nodes[0], *this, out);
  } else {
    lower_linears(group, *this, out);
  }
  return out;
}

const PackedMatrix& Program::matrix(const graph::Weight& weight) {
  return matrices_.try_emplace(weight.name(), weight, precision_, weights_, pool_).first->second;
}

std::byte* Program::scratch(size_t bytes) {
  const size_t offset = std::exchange(scratch_used_, scratch_used_ + round_up(bytes, 256));
  scratch_needed_ = std::max(scratch_needed_, scratch_used_);
  return scratch_ != nullptr ? scratch_ + offset : nullptr;
}

Rows Program::scratch_rows(size_t rows, size_t width, Rows format) {
  format.stride = stride_for(width, format.type);
  format.data = scratch(rows * format.stride);
  return format;
}

const float* Program::angles(const graph::Rotary& rotary, GroupLaunchers& out) {
  const auto [entry, is_new] = angles_.try_emplace(&rotary);
  if (!is_new) return entry->second;
  const size_t count = rotary.frequencies.size();
  entry->second =
      reinterpret_cast<float*>(workspace_.allocate(capacity_.tokens * 2 * count * sizeof(float)));
  AnglesArgs args{.frequencies = weights_.constant(count, [&] { return rotary.frequencies; }),
                  .count = u32(count),
                  .amplitude = rotary.amplitude,
                  .out = entry->second};
  out.launchers.emplace_back([args](const Stream& stream, const Bucket& bucket) mutable {
    args.step = bucket.step;
    stream.launch("angles", {bucket.tokens, 1, 64}, args);
  });
  return entry->second;
}

}  // namespace isoline::backends::cuda
