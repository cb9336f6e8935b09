#include "backends/cuda/program.h"

#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/kernels/matmul_args.h"
#include "graph/cache_groups.h"
#include "graph/select_early.h"

namespace isoline::backends::cuda {
namespace {

static_assert(kCacheBlockTokens == kBlockTokens);
static_assert(kNoIndex == QuantBlocks::kPadding);
static_assert(kStateThreads == StateLayout::kPieceColumns);

size_t cache_row_bytes(const graph::KvCache& cache, DType type) {
  return round_up(cache.head_size, kColumnUnit) * size_of(type);
}

size_t values_at(const graph::KvCache& cache) { return cache.is_latent ? 0 : kBlockTokens; }

GroupLaunchers lower(const graph::Group& group, Program& program) {
  using namespace graph;
  const Node& first = *group.nodes[0];
  GroupLaunchers out;
  program.start_scratch_over();
  if (program.options().keeps_on_host(first)) {
    lower_host_experts(group, program, out);
  } else if (is_one_of<Linear, Dispatch, Combine>(first.op)) {
    lower_matmuls(group, program, out);
  } else if (group.pattern == Group::Pattern::kAttention) {
    lower_attention(group, program, out.launchers);
  } else if (is_one_of<Convolution, GatedDelta>(group.nodes.back()->op)) {
    lower_recurrence(group, program, out.launchers);
  } else if (is_one_of<AllGather>(first.op)) {
    lower_all_gather(first, program, out.launchers);
    out.needs_host = true;
  } else {
    lower_row_op(first, program, out.launchers);
  }
  return out;
}

}  // namespace

void refuse(std::string_view feature, const graph::Node& node) {
  fail("the CUDA backend does not run {} ({} at {}); use --device cpu", feature,
       graph::name_of(node.op), node.name);
}

Program::Program(const graph::Graph& graph, const BackendOptions& options, bool is_portable,
                 const Site& site)
    : graph_(graph::select_early(graph)),
      groups_(graph::fuse(graph_)),
      side_branches_(find_side_branches(groups_)),
      options_(options),
      precision_(options, is_portable),
      site_(site),
      weights_(site.stream),
      workspace_(site.stream),
      sampled_tokens_(workspace_.allocate_array<int32_t>(options.capacity.outputs)) {
  largest_top_k_ = graph::largest_top_k(graph_);
  survey();
  plan_activations();
  plan_cache();
  std::ranges::transform(site.scratch_bytes, scratch_.begin(),
                         [&](size_t bytes) { return workspace_.allocate(bytes); });
  for (size_t i = 0; i < groups_.size(); ++i) {
    const bool is_aside = std::ranges::any_of(
        side_branches_, [&](const SideBranch& branch) { return branch.groups.contains(i); });
    own_scratch_ = is_aside ? Scratch::kSide : Scratch::kMain;
    launchers_.push_back(lower(groups_[i], *this));
  }
  weights_.fill_deferred(site.pool);
  site.matrices->allocator.fill_deferred(site.pool);
  if (site.stream != nullptr) site.matrices->stream->wait();
  site.matrices->is_loaded = true;
}

void Program::survey() {
  size_t experts = 0;
  for (const graph::Node& node : graph_.nodes) {
    if (const size_t count = experts_of(node.op).size(); count > 0) {
      if (count > kMaxExperts) refuse(fmt::format("more than {} experts", kMaxExperts), node);
      experts = std::max(experts, count);
    }
  }
  if (experts == 0) return;
  sorted_ = {workspace_.allocate_array<ExpertSpan>(experts),
             workspace_.allocate_array<uint32_t>(options_.capacity.tokens * largest_top_k_)};
}

Footprint Program::footprint() const {
  const size_t cache = round_up(options_.capacity.blocks * block_bytes(), 256);
  return {.weights = weights_.bytes() + site_.matrices->allocator.bytes(),
          .workspace = std::accumulate(scratch_needed_.begin(), scratch_needed_.end(),
                                       workspace_.bytes() - cache),
          .per_block = std::max<size_t>(block_bytes(), 1),
          .state_blocks = states_.blocks(),
          .on_host = host_bytes_};
}

size_t Program::most_rows(graph::ValueId value) const {
  const Capacity& capacity = options_.capacity;
  return graph_.values[value].axis == graph::Axis::kTokens ? capacity.tokens : capacity.outputs;
}

// When row ops are fused, one row's block may be an op ahead of another's.
std::set<const graph::Group*> Program::overlapping_groups() const {
  std::set<const graph::Group*> groups;
  for (const graph::Group& group : groups_) {
    if (group.pattern == graph::Group::Pattern::kSingle) groups.insert(&group);
  }
  for (const SideBranch& branch : side_branches_) {
    for (size_t i = branch.fork + 1; i <= branch.join; ++i) groups.insert(&groups_[i]);
  }
  return groups;
}

// A value that only feeds matmuls is stored rounded, ready for them.
void Program::plan_activations() {
  const std::vector<bool> rounded = graph::rounded_values(graph_);
  const std::map<graph::ValueId, size_t> buffer_of =
      graph::assign_buffers(graph_, groups_, overlapping_groups());
  values_.resize(graph_.values.size());
  for (const graph::Node& node : graph_.nodes) {
    if (rounded[node.output]) values_[node.output] = precision_.operand_format();
  }
  std::vector<size_t> sizes;
  for (const auto& [id, buffer] : buffer_of) {
    values_[id].stride = stride_for(graph_.values[id].width, values_[id].type);
    sizes.resize(std::max(sizes.size(), buffer + 1));
    sizes[buffer] = std::max(sizes[buffer], most_rows(id) * values_[id].stride);
  }
  std::vector<std::byte*> buffers;
  buffers.reserve(sizes.size());
  for (const size_t size : sizes) buffers.push_back(workspace_.allocate(size));
  for (const auto& [id, buffer] : buffer_of) values_[id].data = buffers[buffer];

  sampler_memory_ = values_[graph_.logits];
  sampler_memory_.data = workspace_.allocate(options_.capacity.outputs * sampler_memory_.stride);
  features_.stride = u32(graph::feature_width(graph_) * sizeof(float));
  features_.data = workspace_.allocate(options_.capacity.tokens * features_.stride);
}

void Program::plan_cache() {
  const graph::BlockLayout layout(graph_, [&](const graph::KvCache& cache) {
    return cache.heads * (kBlockTokens + values_at(cache)) *
           cache_row_bytes(cache, precision_.rounding.cache);
  });
  layer_offsets_ = layout.offsets;
  states_ = StateLayout::within(graph_.states, layout.size, options_.capacity.state_blocks);
  cache_ = workspace_.allocate(options_.capacity.blocks * block_bytes());

  // For split attention, or the one that a fused sort needs.
  size_t counters = 1;
  for (const graph::KvCache& cache : graph_.caches) {
    counters = std::max(counters, kMaxPartialRows * cache.heads);
  }
  finished_blocks_ = workspace_.allocate_array<uint32_t>(counters);
  if (site_.stream == nullptr) return;
  site_.stream->upload(reinterpret_cast<std::byte*>(finished_blocks_),
                       std::vector<std::byte>(counters * sizeof(uint32_t)));
}

CacheLayer Program::cache_layer(size_t index) const {
  const DType type = precision_.rounding.cache;
  return {cache_ != nullptr ? cache_ + layer_offsets_[index] : nullptr,
          block_bytes(),
          u32(cache_row_bytes(graph_.caches[index], type)),
          type,
          u32(graph_.caches[index].group),
          u32(graph_.cache_groups.size()),
          u32(values_at(graph_.caches[index]))};
}

uint32_t Program::number_of(const Tiling& tiling, const graph::Node& node) {
  const size_t number = std::ranges::find(tilings_, tiling) - tilings_.begin();
  if (number == kMaxTilings) refuse("layers that group their heads in three ways", node);
  if (number == tilings_.size()) tilings_.push_back(tiling);
  return u32(number);
}

StateArgs Program::state_layer(size_t index) {
  std::vector<StatePiece> pieces;
  for (size_t head = 0; head < graph_.states[index].heads; ++head) {
    for (const StateLayout::Piece& piece : states_.pieces(index, head)) {
      pieces.push_back(
          {u32(piece.block), u32(piece.offset), u32(piece.first_column), u32(piece.columns)});
    }
  }
  return {.cache = cache_,
          .block_bytes = block_bytes(),
          .pieces = weights_.constant(pieces.size(), [&] { return pieces; }),
          .pieces_per_head = u32(states_.pieces(index, 0).size())};
}

Matrices Program::matrices_of(const graph::Node& node) {
  const std::span<const graph::Node> experts = experts_of(node.op);
  MatrixStore& store = *site_.matrices;
  if (site_.stream != nullptr && !store.is_loaded) {
    store.allocator.reserve(Allocator::count([&](Allocator& counter) {
      for (const graph::Node& expert : experts)
        PackedMatrix(*matrix_of(expert), precision_, counter);
    }));
  }
  Matrices all;
  for (const graph::Node& each : linears_of(node)) {
    const graph::Weight& weight = *matrix_of(each);
    all.push_back(&store.by_name.try_emplace(weight.name(), weight, precision_, store.allocator)
                       .first->second);
  }
  return all;
}

std::byte* Program::scratch(size_t bytes, std::optional<Scratch> kind) {
  const auto i = static_cast<size_t>(kind.value_or(own_scratch_));
  const size_t offset = std::exchange(scratch_used_[i], scratch_used_[i] + round_up(bytes, 256));
  scratch_needed_[i] = std::max(scratch_needed_[i], scratch_used_[i]);
  return scratch_[i] != nullptr ? scratch_[i] + offset : nullptr;
}

Rows Program::scratch_rows(size_t rows, size_t width, Rows format, std::optional<Scratch> kind) {
  format.stride = stride_for(width, format.type);
  format.data = scratch(rows * format.stride, kind);
  return format;
}

const float* Program::angles(const graph::Rotary& rotary, Launchers& out) {
  const auto [entry, is_new] = angles_.try_emplace(&rotary);
  if (!is_new) return entry->second;
  const size_t count = rotary.frequencies.size();
  entry->second = workspace_.allocate_array<float>(options_.capacity.tokens * 2 * count);
  const auto axes = [&] { return std::vector<uint32_t>(rotary.axes.begin(), rotary.axes.end()); };
  const AnglesArgs args{.frequencies = weights_.constant(count, [&] { return rotary.frequencies; }),
                        .axes = weights_.constant(count, axes),
                        .count = u32(count),
                        .amplitude = rotary.amplitude,
                        .out = entry->second};
  out.push_back(row_launcher("angles", graph::Axis::kTokens, {1, 1, 64}, args));
  return entry->second;
}

std::pair<SortedPicks, bool> Program::sorted_picks(graph::ValueId routes) {
  return {sorted_, std::exchange(sorted_routes_, routes) == routes};
}

Backend* Program::load_on_host(const graph::Group& group, const graph::Graph& graph,
                               const BackendOptions& options) {
  const std::shared_ptr<Device> host = cpu::make_device();
  const Footprint footprint = host->footprint(graph, options);
  host_bytes_ += footprint.weights + footprint.workspace;
  if (site_.stream == nullptr) return nullptr;
  return (host_backends_[&group] = host->make_backend(graph, options, site_.pool, nullptr)).get();
}

const Backend* Program::host_backend(const graph::Group& group) const {
  const auto found = host_backends_.find(&group);
  return found != host_backends_.end() ? found->second.get() : nullptr;
}

Matrix read_value(const Program& program, graph::ValueId value, size_t rows) {
  const Rows& from = program.rows_of(value);
  std::vector<std::byte> bytes(rows * from.stride);
  program.site().stream->download(bytes, from.data);
  program.site().stream->wait();
  Matrix matrix(rows, program.graph().values[value].width);
  for (size_t row = 0; row < rows; ++row) {
    widen(from.type, bytes.data() + row * from.stride, matrix.row(row));
  }
  return matrix;
}

}  // namespace isoline::backends::cuda
