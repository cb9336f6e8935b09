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
                      .operands = program_.precision().rounding.operands,
                      .out = args_.out});
  }

  void operator()(const graph::Norm& /*op*/) {
    const NormArgs& args = program_.norm_args(node_);
    add("row_norm", {1, value_.width / args.size, norm_threads(args.size), kNormSharedBytes}, args);
  }

  void operator()(const graph::TopKRouter& op) {
    add("moe_route", {1, 1, 32, 8 * op.top_k},
        RouterArgs{.experts = u32(width_of(node_.inputs[0])),
                   .top_k = u32(op.top_k),
                   .is_softmax = op.scoring == graph::TopKRouter::Scoring::kSoftmax,
                   .renormalizes = op.renormalize,
                   .logits = args_.a,
                   .routes = args_.out});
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
        [&](const graph::Inject& inject) {
          args_.b = shifted(program_.features(), 0, inject.first);
          args_.join = inject.replaces ? Join::kReplace : Join::kAdd;
          args_.needs_features = true;
        },
        [&](const graph::Unary& unary) { args_.fn = unary.fn; },
        [&](const graph::Glu& glu) {
          args_.fn = glu.fn;
          args_.clamp = glu.clamp;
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
    add(args_);
  }

 private:
  size_t width_of(graph::ValueId value) const { return program_.graph().values[value].width; }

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
