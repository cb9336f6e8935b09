#include "backends/cuda/kernels/args.h"
#include "backends/cuda/kernels/matmul_args.h"
#include "backends/cuda/program.h"
#include "base/overloaded.h"

namespace isoline::backends::cuda {
namespace {

class RowLowering {
 public:
  RowLowering(const graph::Node& node, Program& program, Launchers& out)
      : node_(node),
        program_(program),
        out_(out),
        value_(program.graph().values[node.output]),
        args_{.width = u32(value_.width), .out = program.rows_of(node.output)} {
    if (!node.inputs.empty()) args_.a = program.rows_of(node.inputs[0]);
    if (node.inputs.size() > 1) args_.b = program.rows_of(node.inputs[1]);
  }

  void operator()(const graph::Embedding& op) {
    const PackedMatrix& table = *program_.matrices_of(node_)[0];
    add("embedding", across(table.places),
        EmbeddingArgs{.sampled_tokens = program_.sampled_tokens(),
                      .layout = table.layout,
                      .table = table.strips,
                      .places = table.places,
                      .first_token = u32(op.first_token),
                      .tokens = u32(op.table.rows()),
                      .node = u32(node_.output),
                      .operands = program_.precision().rounding.lora_operands(),
                      .out = args_.out});
  }

  void operator()(const graph::Norm& op) {
    constexpr size_t kShortSpansInABlock = 8;
    const size_t size = op.weight.columns();
    Allocator& constants = program_.constants();
    // Several heads in a row are summed in order, so a rank that has only one must do the same.
    const bool may_be_head = size <= kMaxHeadSize;
    NormArgs args{.node = u32(node_.output),
                  .size = u32(size),
                  .spans = u32(value_.width / size),
                  .epsilon = op.epsilon,
                  .gains = constants.constant(size, [&] { return op.gains(); }),
                  .sums_in_order = may_be_head || !program_.precision().uses_mma,
                  .x = args_.a,
                  .out = args_.out};
    if (op.kind == graph::Norm::Kind::kLayer) {
      args.biases = constants.constant(size, [&] { return op.biases(); });
    }
    if (op.kind != graph::Norm::Kind::kLayer && size % 4 == 0 && value_.width <= kMostNormTerms) {
      return out_.push_back(fused_launcher(value_.axis, args));
    }
    LaunchShape shape{1, args.spans,
                      std::min<size_t>(round_up(ceil_div(size, 16), 32), kNormThreads),
                      norm_shared_bytes(args.size)};
    if (has_short_spans(args)) {
      shape = {1, ceil_div(args.spans, kShortSpansInABlock), 16 * kShortSpansInABlock};
    }
    add("row_norm", shape, args);
  }

  void operator()(const graph::TopKRouter& op) {
    const size_t experts = width_of(node_.inputs[0]);
    Allocator& constants = program_.constants();
    const RouterArgs args{
        .experts = u32(experts),
        .top_k = u32(op.top_k),
        .is_softmax = op.scoring == graph::TopKRouter::Scoring::kSoftmax,
        .renormalizes = op.renormalize,
        .groups = u32(op.groups),
        .top_groups = u32(op.top_groups),
        .epsilon = graph::TopKRouter::kEpsilon,
        .biases = constants.constant(experts, [&] { return op.biases(experts); }),
        .factors = constants.constant(experts, [&] { return op.factors(experts); }),
        .logits = args_.a,
        .routes = args_.out};
    add("moe_route", {1, 1, 32, shared_bytes_of(args)}, args);
    out_.back().fusable = Fusable{args, value_.axis};
  }

  void operator()(const graph::HeadLinear& op) {
    const graph::Weight& first = op.matrices.front();
    const DType type = program_.precision().rounding.weights.value_or(first.dtype());
    const size_t bytes = first.rows() * first.columns() * size_of(type);
    const std::byte* weights = program_.constants().constant(op.matrices.size() * bytes, [&] {
      std::vector<std::byte> all(op.matrices.size() * bytes);
      program_.site().pool.for_each(op.matrices.size(), [&](size_t head, size_t /*thread*/) {
        narrow(transposed(op.matrices[head].read_rows(0, first.rows())).values(), type,
               &all[head * bytes]);
      });
      return all;
    });
    HeadLinearArgs args{
        .x = args_.a,
        .weights{const_cast<std::byte*>(weights), u32(first.rows() * size_of(type)), type},
        .out = args_.out,
        .width = args_.width,
        .head_size = u32(op.head_size),
        .output_size = u32(op.output_size()),
        .first_multiplied = u32(op.multiplied.first),
        .multiplied = u32(op.multiplied.count),
        .first_copied = u32(op.copied.first),
        .copied = u32(op.copied.count)};
    out_.emplace_back(
        [args, axis = value_.axis](const Stream& stream, const Bucket& bucket) mutable {
          args.rows = bucket.step_rows(axis);
          LaunchShape shape = across(args.width);
          shape.grid_x = ceil_div(bucket.rows(axis), kHeadLinearRows);
          stream.launch("head_linear", shape, args);
        });
  }

  void operator()(const graph::Rope& /*op*/) { lower_rope(node_, program_, out_); }

  void operator()(const graph::PatchMerge& op) {
    const uint32_t width = u32(width_of(node_.inputs[0]));
    for (size_t i = 0; i < op.count; ++i) {
      add({.width = width,
           .a = shifted(args_.a, i),
           .out = shifted(args_.out, 0, i * width),
           .selects_outputs = true});
    }
  }

  void operator()(const graph::Concat& /*op*/) {
    for (size_t column = 0; const graph::ValueId part : node_.inputs) {
      add({.width = u32(width_of(part)),
           .a = program_.rows_of(part),
           .out = shifted(args_.out, 0, column)});
      column += width_of(part);
    }
  }

  // The others are one launch of the elementwise kernel.
  template <typename Op>
  void operator()(const Op& op) {
    using Join = ElementwiseArgs::Join;
    Overloaded{
        [&](const graph::Input& input) { args_.a = shifted(program_.features(), 0, input.first); },
        [&](const graph::PositionEmbedding& positions) { read_table(positions); },
        [&](const graph::Clamp& clamp) {
          args_.bounds = program_.constants().constant(
              2, [&] { return std::vector{clamp.low.read_all()[0], clamp.high.read_all()[0]}; });
        },
        [&](const graph::Inject& inject) {
          args_.b = shifted(program_.features(), 0, inject.first);
          args_.join = inject.replaces ? Join::kReplace : Join::kAdd;
          args_.needs_features = true;
        },
        [&](const graph::Unary& unary) { args_.fn = unary.fn; },
        [&](const graph::Glu& glu) {
          args_.fn = glu.fn;
          args_.clamp = glu.clamp;
          args_.b_offset = glu.up_offset;
        },
        [&](const graph::Mul&) {
          if (width_of(node_.inputs[0]) == 1) read_columns([](size_t) { return 0; });
        },
        [&](const graph::Scale& scale) { args_.factor = scale.factor; },
        [&](const graph::Add&) { args_.join = Join::kAdd; },
        [&](const graph::Slice& slice) {
          read_columns([&](size_t i) { return slice.source_of(i); });
        },
        [&](const graph::SelectOutputs&) { args_.selects_outputs = true; },
        [&](const auto& /*other*/) { refuse("this op alone", node_); },
    }(op);
    // The features' rows are not padded.
    const bool is_fusable = !std::is_same_v<Op, graph::Input> && args_.a.type == DType::kF32 &&
                            !args_.selects_outputs && args_.positions_per_row == 0 &&
                            !args_.needs_features;
    is_fusable ? out_.push_back(fused_launcher(value_.axis, args_)) : add(args_);
  }

 private:
  size_t width_of(graph::ValueId value) const { return program_.graph().values[value].width; }

  void read_table(const graph::PositionEmbedding& op) {
    const float* table = program_.constants().constant(op.table.rows() * value_.width,
                                                       [&] { return op.table.read_all(); });
    args_.a = {reinterpret_cast<std::byte*>(const_cast<float*>(table)),
               u32(value_.width * sizeof(float))};
    args_.positions_per_row = u32(op.positions_per_row);
    args_.last_row = u32(op.table.rows() - 1);
  }

  void read_columns(const std::function<size_t(size_t)>& source_of) {
    args_.columns = program_.constants().constant(value_.width, [&] {
      std::vector<uint32_t> columns(value_.width);
      for (size_t i = 0; i < columns.size(); ++i) columns[i] = u32(source_of(i));
      return columns;
    });
  }

  template <typename Args>
  void add(const char* kernel, const LaunchShape& shape, const Args& args) {
    out_.push_back(row_launcher(kernel, value_.axis, shape, args));
  }
  void add(const ElementwiseArgs& args) { out_.push_back(elementwise_launcher(value_.axis, args)); }

  const graph::Node& node_;
  Program& program_;
  Launchers& out_;
  graph::Value value_;
  ElementwiseArgs args_;
};

}  // namespace

void lower_row_op(const graph::Node& node, Program& program, Launchers& out) {
  std::visit(RowLowering(node, program, out), node.op);
}

}  // namespace isoline::backends::cuda
