#include "backends/cuda/device_adapter.h"
#include "backends/cuda/kernels/matmul_args.h"
#include "backends/cuda/matmul_builder.h"

namespace isoline::backends::cuda {
namespace {

// Lowers a group of linears, of dispatches or of a combine, with and without adapters.
class MatmulLowering {
 public:
  MatmulLowering(const graph::Group& group, Program& program)
      : group_(group),
        program_(program),
        first_(*group.nodes.front()),
        last_(*group.nodes.back()),
        combines_(first_.as<graph::Combine>() != nullptr),
        is_gated_(last_.as<graph::Glu>() != nullptr) {
    const graph::ValueId x = first_.inputs[0];
    input_ = {value(x).axis, program.rows_of(x), value(x).width, program.most_rows(x)};
    if (const auto* linear = first_.as<graph::Linear>()) input_.is_lm_head = linear->is_lm_head;
    if (!experts_of(first_.op).empty()) sort_picks();
    for (const graph::Node* node : group.nodes) {
      if (matrix_of(*node) != nullptr || !experts_of(node->op).empty()) add_projection(*node);
    }
    if (const auto* glu = last_.as<graph::Glu>()) fn_ = glu->fn;
    if (const auto* unary = last_.as<graph::Unary>()) fn_ = unary->fn;
    if (last_.as<graph::Add>() != nullptr) residual_ = program.rows_of(group.residual());
  }

  void lower(GroupLaunchers& out) {
    out.launchers = sorting_;
    MatmulBuilder plain(begin(out.launchers), program_, out.launchers);
    if (is_gated_) {
      plain.add_gated(projections_[0], projections_[1], fn_);
    } else if (projections_.size() > 1) {
      plain.add_siblings(projections_);
    } else {
      plain.add(projections_, {.fn = fn_, .residual = combines_ ? Rows() : residual_});
    }
    end(out.launchers);
    out.matmul_families = plain.families();
    if (program_.options().adapter_rank > 0) lower_adapted(out.adapted);
  }

 private:
  const graph::Value& value(graph::ValueId id) const { return program_.graph().values[id]; }

  void sort_picks() {
    const graph::ValueId routes = first_.inputs[1];
    const uint32_t top_k = u32(value(routes).width / 2);
    const auto [sorted, is_done] = program_.sorted_picks(routes);
    input_.picks = {program_.rows_of(routes), top_k, combines_ ? 1 : top_k};
    input_.most_picks *= top_k;
    input_.experts = experts_of(first_.op).size();
    input_.sorted = sorted;
    if (combines_) input_.width /= top_k;
    if (is_done) return;
    SortArgs args{.picks = input_.picks, .experts = u32(input_.experts), .sorted = sorted};
    sorting_.emplace_back(
        [args, axis = input_.axis](const Stream& stream, const Bucket& bucket) mutable {
          args.rows = bucket.step_rows(axis);
          const size_t picks = bucket.rows(axis) * args.picks.top_k;
          const size_t threads =
              std::min<size_t>(round_up(std::max<size_t>(picks, args.experts), 32), 1024);
          stream.launch("moe_sort",
                        {std::min<size_t>(picks, 1), 1, threads, size_t{4} * args.experts}, args);
        });
    sorting_.back().fusable = Fusable{args, input_.axis};
  }

  void add_projection(const graph::Node& node) {
    const std::span<const graph::Node> linears = linears_of(node);
    const size_t channels = matrix_of(linears[0])->rows();
    Projection& projection =
        projections_.emplace_back(Projection{&node, program_.matrices_of(node), channels});
    if (!linears[0].as<graph::Linear>()->bias) return;
    const size_t padded = round_up(channels, kColumnUnit);
    projection.bias = program_.constants().constant(linears.size() * padded, [&] {
      std::vector<float> all(linears.size() * padded);
      for (size_t i = 0; i < linears.size(); ++i) {
        std::ranges::copy(linears[i].as<graph::Linear>()->bias->read_all(), &all[i * padded]);
      }
      return all;
    });
  }

  // A value that has its picks side by side, as a matrix with a row for each. That is only a view
  // if they are aligned, and else `copies` gets what copies them in or out.
  Rows by_pick(graph::ValueId id, bool is_input, Launchers& copies) {
    const Rows& rows = program_.rows_of(id);
    const size_t top_k = input_.picks.top_k;
    const size_t width = value(id).width / top_k;
    if (top_k == 1) return rows;
    Rows picks = rows;
    picks.stride = u32(width * size_of(rows.type));
    if (width % kColumnUnit == 0 && rows.stride == top_k * picks.stride) return picks;

    picks = program_.scratch_rows(input_.most_picks, width, rows);
    for (size_t slot = 0; slot < top_k; ++slot) {
      ElementwiseArgs args{
          .width = u32(width), .a = shifted(picks, slot), .out = shifted(rows, 0, slot * width)};
      args.a.stride *= u32(top_k);
      if (is_input) std::swap(args.a, args.out);
      copies.push_back(elementwise_launcher(input_.axis, args));
    }
    return picks;
  }

  // Settles where the input comes from, and where each projection's result goes.
  MatmulInput begin(Launchers& out) {
    program_.start_scratch_over();
    ending_.clear();
    MatmulInput input = input_;
    if (combines_) {
      input.x = by_pick(first_.inputs[0], /*is_input=*/true, out);
      const size_t width = projections_[0].channels;
      projections_[0].out =
          program_.scratch_rows(input.most_picks, width, {}, Scratch::kExpertResults);
      const CombineArgs args{.picks = input.picks,
                             .width = u32(width),
                             .sums = projections_[0].out,
                             .residual = residual_,
                             .out = program_.rows_of(last_.output)};
      ending_.push_back(fused_launcher(input.axis, args));
      return input;
    }
    for (size_t i = 0; i < group_.outputs.size(); ++i) {
      projections_[i].out = by_pick(group_.outputs[i], /*is_input=*/false, ending_);
    }
    return input;
  }

  void end(Launchers& out) const { out.insert(out.end(), ending_.begin(), ending_.end()); }

  // The base weights are read once for all rows, whatever their adapters. Their sums wait in
  // floats for LoRA's terms, and expanding then does the epilogue's work.
  void lower_adapted(Launchers& out) {
    out = sorting_;
    const MatmulInput input = begin(out);
    MatmulBuilder base(input, program_, out);
    std::vector<Projection> sums = projections_;
    for (Projection& each : sums) {
      each.bias = nullptr;
      if (!combines_) each.out = base.floats_for(each);
    }
    base.add_siblings(sums);
    for (size_t first = 0; first < sums.size(); first += kMaxLoraProjections) {
      const Range some{first, std::min<size_t>(kMaxLoraProjections, sums.size() - first)};
      const LoraArgs args = lora_args(input, sums, some);
      const bool may_go_aside = first == 0 && !out.back().is_sibling;
      out.push_back(shrink_launcher(input.axis, args));
      out.back().is_sibling = may_go_aside;
      for (size_t i = first; i < some.end(); ++i)
        out.push_back(replacement_launcher(input, sums[i]));
      out.push_back(expand_launcher(input.axis, args));
    }
    end(out);
  }

  // An adapter that replaces a matrix gets a matmul of its own, over the sums of its rows.
  static Launcher replacement_launcher(const MatmulInput& input, const Projection& sums) {
    return [input, node = sums.node, out = sums.out](const Stream& stream, const Bucket& bucket) {
      for (const auto& [rows, adapter] : bucket.runs(input.axis)) {
        if (adapter == nullptr) continue;
        for (const auto& [layout, bank] : adapter->replacements(*node)) {
          const GemmArgs args{.first_pick = u32(rows.first * input.picks.top_k),
                              .end_pick = u32(rows.end() * input.picks.top_k),
                              .x = input.x,
                              .x_bytes = u32(input.width * size_of(input.x.type)),
                              .picks_per_x = input.picks.per_input,
                              .layout = layout,
                              .matrices{bank},
                              .outs{out}};
          launch_gemm(stream, bucket, input, args, 1);
        }
      }
    };
  }

  LoraArgs lora_args(const MatmulInput& input, const std::vector<Projection>& sums, Range some) {
    const Precision& precision = program_.precision();
    LoraArgs args{.picks = input.picks,
                  .x = input.x,
                  .depth = u32(input.width),
                  .operands = precision.rounding.lora_operands(),
                  .is_portable = !precision.uses_mma,
                  .count = u32(some.count),
                  .is_gated = is_gated_,
                  .fn = fn_,
                  .residual = combines_ ? Rows() : residual_};
    for (size_t i = 0; i < some.count; ++i) {
      const Projection& own = projections_[some.first + i];
      args.projections[i] = {.node = u32(own.node->output),
                             .expert_nodes = nodes_of(experts_of(own.node->op)),
                             .channels = u32(own.channels),
                             .sums = sums[some.first + i].out,
                             .bias = own.bias,
                             .out = own.out};
    }
    return args;
  }

  // Along the grid's x, there is a block for each LoraSpan, or with experts for each pick.
  static size_t lora_tiles(const Bucket& bucket, graph::Axis axis, const Picks& picks) {
    if (picks.routes.data != nullptr) return bucket.rows(axis) * picks.top_k;
    return bucket.lora_spans[static_cast<size_t>(axis)];
  }

  static uint32_t lora_rows(const Bucket& bucket, graph::Axis axis, const Picks& picks) {
    return picks.routes.data != nullptr ? kFewLoraRows : lora_rows_for(bucket.rows(axis));
  }

  static void launch_lora(const Stream& stream, const Bucket& bucket, graph::Axis axis,
                          std::string_view name, const LaunchShape& shape, LoraArgs args) {
    bind_step(args, bucket, axis);
    stream.launch(fmt::format("lora_{}_{}", name, lora_rows(bucket, axis, args.picks)), shape,
                  args);
  }

  Launcher shrink_launcher(graph::Axis axis, const LoraArgs& args) const {
    return [=, rank = program_.options().adapter_rank](const Stream& stream, const Bucket& bucket) {
      constexpr size_t kEnoughBlocks = 1024;
      const size_t tiles = lora_tiles(bucket, axis, args.picks);
      const size_t along_rank = std::clamp<size_t>(
          kEnoughBlocks / (tiles + 1), 1,
          ceil_div(rank, lora_directions_for(lora_rows(bucket, axis, args.picks))));
      const size_t threads =
          std::min<size_t>(round_up(ceil_div(args.depth, 4), 32), kLoraShrinkThreads);
      launch_lora(stream, bucket, axis, "shrink",
                  {tiles, args.count * along_rank, threads, kLoraShrinkSharedBytes}, args);
    };
  }

  static Launcher expand_launcher(graph::Axis axis, const LoraArgs& args) {
    const size_t widest =
        std::ranges::max(args.projections, {}, &LoraArgs::Projection::channels).channels;
    const size_t across = args.count * ceil_div(widest, size_t{4} * kLoraThreads);
    return [=](const Stream& stream, const Bucket& bucket) {
      launch_lora(
          stream, bucket, axis, "expand",
          {lora_tiles(bucket, axis, args.picks), across, kLoraThreads, kLoraExpandSharedBytes},
          args);
    };
  }

  const uint32_t* nodes_of(std::span<const graph::Node> experts) {
    return program_.constants().constant(experts.size(), [&] {
      std::vector<uint32_t> nodes;
      for (const graph::Node& expert : experts) nodes.push_back(u32(expert.output));
      return nodes;
    });
  }

  const graph::Group& group_;
  Program& program_;
  const graph::Node& first_;
  const graph::Node& last_;
  bool combines_;
  bool is_gated_;
  MatmulInput input_{};
  std::vector<Projection> projections_;
  ActivationFn fn_ = ActivationFn::kIdentity;
  Rows residual_;
  Launchers sorting_;
  Launchers ending_;
};

}  // namespace

void lower_matmuls(const graph::Group& group, Program& program, GroupLaunchers& out) {
  MatmulLowering(group, program).lower(out);
}

}  // namespace isoline::backends::cuda
