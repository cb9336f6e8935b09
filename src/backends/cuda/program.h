#pragma once

#include <functional>
#include <map>
#include <set>

#include "backends/cuda/packed_matrix.h"

namespace isoline::backends::cuda {

// The sizes that grids are made for. They may exceed the step's own, which kernels read for
// themselves.
struct Bucket {
  const StepHeader* step = nullptr;
  size_t tokens = 0;
  size_t outputs = 0;
  size_t tiles = 0;
  size_t merges = 0;
  std::optional<uint32_t> variant;  // For checks: every matmul's tile, if it has that many.
  size_t most_channels = SIZE_MAX;  // For checks: matmuls may leave out the later ones.

  size_t rows(graph::Axis axis) const { return axis == graph::Axis::kTokens ? tokens : outputs; }
  const uint32_t* row_count(graph::Axis axis) const {
    return axis == graph::Axis::kTokens ? &step->tokens : &step->outputs;
  }
};

using Launcher = std::function<void(const Stream& stream, const Bucket& bucket)>;

// What runs one fused group.
struct GroupLaunchers {
  std::vector<Launcher> launchers;
  std::set<std::string> matmul_families;
};

// A graph on the GPU: its weights, activations and cache, and the launches of each fused group.
class Program {
 public:
  // Without a stream it only counts; that also gives the `scratch_bytes` for loading. Fails on an
  // op that has no kernel.
  Program(const graph::Graph& graph, const Precision& precision, const Capacity& capacity,
          const Stream* stream, size_t scratch_bytes, ThreadPool& pool);

  const graph::Graph& graph() const { return graph_; }
  const std::vector<graph::Group>& groups() const { return groups_; }
  const GroupLaunchers& launchers(size_t group) const { return launchers_[group]; }
  const Precision& precision() const { return precision_; }
  const Capacity& capacity() const { return capacity_; }
  size_t queries_per_key() const { return queries_per_key_; }  // Heads, in every layer.
  Footprint footprint() const;
  size_t scratch_bytes() const { return scratch_needed_; }

  const Rows& rows_of(graph::ValueId value) const { return values_[value]; }
  size_t most_rows(graph::ValueId value) const;
  std::byte* block_at(BlockId block) const { return cache_ + block * block_bytes_; }
  size_t block_bytes() const { return block_bytes_; }
  int32_t* sampled_tokens() const { return sampled_tokens_; }
  const Rows& sampler_memory() const { return sampler_memory_; }

  // The rest is for lowering a group.
  const PackedMatrix& matrix(const graph::Weight& weight);
  Allocator& constants() { return weights_; }
  CacheLayer cache_layer(size_t index) const;
  // Memory that lasts while the group runs.
  std::byte* scratch(size_t bytes);
  Rows scratch_rows(size_t rows, size_t width, Rows format);
  // The step's cosines and sines. The first group that asks computes them.
  const float* angles(const graph::Rotary& rotary, GroupLaunchers& out);

 private:
  void plan_activations();
  void plan_cache();
  GroupLaunchers lower(const graph::Group& group);

  graph::Graph graph_;
  std::vector<graph::Group> groups_;
  Precision precision_;
  Capacity capacity_;
  ThreadPool& pool_;
  Allocator weights_;
  Allocator workspace_;
  std::map<std::string, PackedMatrix> matrices_;
  std::map<const graph::Rotary*, float*> angles_;
  std::vector<Rows> values_;
  std::vector<size_t> layer_offsets_;  // Within a cache block.
  size_t block_bytes_ = 0;
  size_t queries_per_key_ = 0;
  std::byte* cache_ = nullptr;
  std::byte* scratch_;
  size_t scratch_used_ = 0;  // By the group that is being lowered.
  size_t scratch_needed_ = 0;
  int32_t* sampled_tokens_;
  Rows sampler_memory_;
  std::vector<GroupLaunchers> launchers_;
};

// Fails, saying that the backend does not run this.
[[noreturn]] void refuse(std::string_view feature, const graph::Node* node = nullptr);

// For kLinears, kLinearAdd, kLinearUnary and kGatedLinears.
void lower_linears(const graph::Group& group, Program& program, GroupLaunchers& out);
void lower_attention(const graph::Group& group, Program& program, GroupLaunchers& out);
void lower_rope(const graph::Node& node, Program& program, GroupLaunchers& out);
// For any other node that stands alone.
void lower_row_op(const graph::Node& node, Program& program, GroupLaunchers& out);
Launcher elementwise_launcher(graph::Axis axis, const ElementwiseArgs& args,
                              bool selects_outputs = false);

// How many rows of attention may be split over their segments in one step.
inline constexpr size_t kMaxPartialRows = 8192;

}  // namespace isoline::backends::cuda
