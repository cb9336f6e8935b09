#include "backends/cpu/backend.h"

#include <algorithm>

#include "backends/cpu/fused_op.h"
#include "graph/select_early.h"

namespace isoline::backends::cpu {
namespace {

std::shared_ptr<PackedWeights> load_weights(const graph::Graph& graph, const Options& options,
                                            const Precision& precision, ThreadPool& pool) {
  const auto pack = [&] { return std::make_shared<PackedWeights>(graph, precision, pool); };
  return options.shared_weights != nullptr ? options.shared_weights->get(options.role, pack)
                                           : pack();
}

// Of the copy of each pick's row that RoutedRows makes. Integer experts take a little less.
size_t gathered_bytes(const graph::Graph& graph, const Precision& precision, size_t tokens) {
  size_t widest = 0;
  for (const graph::Node& node : graph.nodes) {
    if (!experts_of(node.op).empty())
      widest = std::max(widest, matrix_of(experts_of(node.op)[0])->columns());
  }
  if (widest == 0) return 0;
  return tokens * largest_top_k(graph) * Activation::stride_for(widest, precision.operands);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const graph::Graph& graph, const Options& options, const Precision& precision,
             ThreadPool& pool)
      : graph_(graph::select_early(graph)),
        groups_(graph::fuse(graph_)),
        weights_(load_weights(graph_, options, precision, pool)),
        resources_{
            .kernels = options.kernels,
            .pool = pool,
            .link = options.link,
            .precision = precision,
            .weights = *weights_,
            .activations{graph_, groups_, precision, options.capacity},
            .cache{graph_, precision.cache, options.capacity.blocks, options.capacity.state_blocks},
            .angles{graph_, options.capacity.tokens},
            .adapted{options.capacity.tokens * largest_top_k(graph_), precision.operands},
            .thread_scratch{Scratch(pool.size())},
            .shared_scratch{Scratch(1)}} {
    for (const graph::Group& group : groups_) ops_.push_back(make_op(group));
  }

  MatrixView run(const Step& step, const Observer& observer) override {
    for (const BlockCopy& copy : step.copies) resources_.cache.copy(copy, resources_.pool);
    resources_.adapted.prepare(step);
    resources_.angles.prepare(step, resources_.pool);
    for (size_t i = 0; i < ops_.size(); ++i) {
      ops_[i]->run(step);
      if (observer) {
        observer({graph_, groups_[i], resources_.kernels.name,
                  [&](graph::ValueId id) { return resources_.activations[id].copy(step); }});
      }
    }
    resources_.weights.check_unchanged();
    const Activation& logits = resources_.activations[graph_.logits];
    return {logits.floats(0), step.outputs.size(), logits.value.width,
            logits.stride / sizeof(float)};
  }

  Matrix hidden(const Step& step) const override {
    return resources_.activations[graph_.hidden.value()].copy(step);
  }

  std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& adapter) const override {
    return std::make_shared<PackedAdapter>(adapter, groups_, resources_.precision);
  }

  size_t block_bytes() const override { return resources_.cache.exported_bytes(); }
  void export_block(BlockId block, std::span<std::byte> out) const override {
    resources_.cache.export_block(block, out);
  }
  void import_block(BlockId block, std::span<const std::byte> bytes) override {
    resources_.cache.import_block(block, bytes);
  }

  void prefault_block(BlockId block) override { resources_.cache.prefault(block); }

  Rounding rounding() const override { return resources_.precision.rounding(); }

  std::string describe() const override {
    const std::string& arithmetic = resources_.precision.arithmetic;
    return fmt::format("cpu, {} kernels{}", resources_.kernels.name,
                       arithmetic.empty() ? "" : ", native numerics of " + arithmetic);
  }

 private:
  std::unique_ptr<FusedOp> make_op(const graph::Group& group) {
    using enum graph::Group::Pattern;
    const graph::Node& first = *group.nodes[0];
    if (first.as<graph::Convolution>() != nullptr) return make_recurrent_op(group, resources_);
    if (!experts_of(first.op).empty()) return make_moe_op(group, resources_);
    if (first.as<graph::AllGather>() != nullptr) return make_all_gather_op(first, resources_);
    if (first.as<graph::HeadLinear>() != nullptr) return make_head_linear_op(first, resources_);
    switch (group.pattern) {
      case kSingle: return make_row_op(first, resources_);
      case kAttention: return make_attention_op(graph_, group, resources_);
      case kGatedDelta: return make_recurrent_op(group, resources_);
      default: return make_linear_op(group, resources_);
    }
  }

  graph::Graph graph_;
  std::vector<graph::Group> groups_;
  std::shared_ptr<const PackedWeights> weights_;
  Resources resources_;
  std::vector<std::unique_ptr<FusedOp>> ops_;
};

}  // namespace

Footprint footprint(const graph::Graph& graph, const Options& options) {
  const Precision precision(options);
  const graph::Graph planned = graph::select_early(graph);
  const PagedKvCache cache(planned, precision.cache, 0, options.capacity.state_blocks);
  return {
      .weights = PackedWeights::bytes_for(planned, precision),
      .workspace = Activations(planned, graph::fuse(planned), precision, options.capacity).bytes() +
                   gathered_bytes(planned, precision, options.capacity.tokens),
      .per_block = cache.block_bytes(),
      .state_blocks = cache.states().blocks(),
  };
}

std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Options& options,
                                      ThreadPool& pool) {
  return std::make_unique<CpuBackend>(graph, options, Precision(options), pool);
}

}  // namespace isoline::backends::cpu
