#pragma once

#include <map>

#include "backends/cuda/launcher.h"
#include "backends/cuda/packed_matrix.h"
#include "backends/cuda/side_branch.h"
#include "backends/interface/state_layout.h"

namespace isoline::backends::cuda {

class RankExchange;

// Launches that may overlap have their working memory apart: those of a side branch, and the
// experts' results, which are added up in the launch that prepares the next group's input.
enum class Scratch : uint8_t { kMain, kSide, kExpertResults };
using ScratchBytes = std::array<size_t, 3>;

// Where a program runs. Without a stream it only counts; that also gives the `scratch_bytes`.
struct Site {
  ThreadPool& pool;
  const Stream* stream = nullptr;
  ScratchBytes scratch_bytes{};
  RankExchange* ranks = nullptr;
  std::shared_ptr<MatrixStore> matrices = std::make_shared<MatrixStore>(nullptr);
};

// How attention cuts a chunk's rows into QueryTiles.
struct Tiling {
  size_t rows_per_token;
  size_t rows_per_tile;

  bool operator==(const Tiling&) const = default;
};

// A graph on the GPU: its weights, activations and cache, and the launches of each fused group.
class Program {
 public:
  // Fails on an op that has no kernel.
  Program(const graph::Graph& graph, const BackendOptions& options, bool is_portable,
          const Site& site);

  const graph::Graph& graph() const { return graph_; }
  const std::vector<graph::Group>& groups() const { return groups_; }
  const GroupLaunchers& launchers(size_t group) const { return launchers_[group]; }
  const BackendOptions& options() const { return options_; }
  const Precision& precision() const { return precision_; }
  const Site& site() const { return site_; }
  const std::vector<Tiling>& tilings() const { return tilings_; }
  size_t largest_top_k() const { return largest_top_k_; }
  Footprint footprint() const;
  const ScratchBytes& scratch_bytes() const { return scratch_needed_; }
  const std::vector<SideBranch>& side_branches() const { return side_branches_; }

  const Rows& rows_of(graph::ValueId value) const { return values_[value]; }
  size_t most_rows(graph::ValueId value) const;
  std::byte* block_at(BlockId block) const { return cache_ + block * block_bytes(); }
  size_t block_bytes() const { return states_.block_bytes(); }
  const Rows& features() const { return features_; }
  int32_t* sampled_tokens() const { return sampled_tokens_; }
  const Rows& sampler_memory() const { return sampler_memory_; }
  // The backend of a group whose experts are on the CPU, or null.
  const Backend* host_backend(const graph::Group& group) const;

  // The rest is for lowering a group.
  Matrices matrices_of(const graph::Node& node);
  Allocator& constants() { return weights_; }
  CacheLayer cache_layer(size_t index) const;
  uint32_t number_of(const Tiling& tiling, const graph::Node& node);
  StateArgs state_layer(size_t index);
  // Memory that lasts while the group runs, or until it is started over.
  std::byte* scratch(size_t bytes, std::optional<Scratch> kind = {});
  Rows scratch_rows(size_t rows, size_t width, Rows format, std::optional<Scratch> kind = {});
  void start_scratch_over() { scratch_used_ = {}; }
  // The step's cosines and sines. The first group that asks computes them.
  const float* angles(const graph::Rotary& rotary, Launchers& out);
  uint32_t* finished_blocks() const { return finished_blocks_; }
  // Room for the sorted picks of these routes, and whether an earlier group has left them there.
  std::pair<SortedPicks, bool> sorted_picks(graph::ValueId routes);
  // Null while counting.
  Backend* load_on_host(const graph::Group& group, const graph::Graph& graph,
                        const BackendOptions& options);

 private:
  void survey();
  std::set<const graph::Group*> overlapping_groups() const;
  void plan_activations();
  void plan_cache();

  graph::Graph graph_;
  std::vector<graph::Group> groups_;
  std::vector<SideBranch> side_branches_;
  BackendOptions options_;
  Precision precision_;
  Site site_;
  Allocator weights_;
  Allocator workspace_;
  std::map<const graph::Rotary*, float*> angles_;
  std::map<const graph::Group*, std::unique_ptr<Backend>> host_backends_;
  size_t host_bytes_ = 0;
  std::vector<Rows> values_;
  std::vector<size_t> layer_offsets_;  // Within a cache block.
  StateLayout states_{{}, 0};
  std::vector<Tiling> tilings_;
  size_t largest_top_k_ = 1;
  uint32_t* finished_blocks_ = nullptr;
  std::byte* cache_ = nullptr;
  std::array<std::byte*, 3> scratch_{};
  Scratch own_scratch_ = Scratch::kMain;  // Of the group that is being lowered.
  ScratchBytes scratch_used_{};
  ScratchBytes scratch_needed_{};
  int32_t* sampled_tokens_;
  Rows sampler_memory_;
  Rows features_;
  SortedPicks sorted_;
  std::optional<graph::ValueId> sorted_routes_;
  std::vector<GroupLaunchers> launchers_;
};

// Fails, saying that the backend does not run this.
[[noreturn]] void refuse(std::string_view feature, const graph::Node& node);

// For a group of linears or of experts.
void lower_matmuls(const graph::Group& group, Program& program, GroupLaunchers& out);
void lower_host_experts(const graph::Group& group, Program& program, GroupLaunchers& out);
void lower_attention(const graph::Group& group, Program& program, Launchers& out);
void lower_rope(const graph::Node& node, Program& program, Launchers& out);
void lower_recurrence(const graph::Group& group, Program& program, Launchers& out);
void lower_all_gather(const graph::Node& node, Program& program, Launchers& out);
// For any other node that stands alone.
void lower_row_op(const graph::Node& node, Program& program, Launchers& out);

// The first rows of a value, once the stream has come this far.
Matrix read_value(const Program& program, graph::ValueId value, size_t rows);

// How many rows of attention may be split over their segments in one step.
inline constexpr size_t kMaxPartialRows = 8192;

}  // namespace isoline::backends::cuda
