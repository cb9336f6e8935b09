#include "backends/cuda/program.h"
#include "base/overloaded.h"

namespace isoline::backends::cuda {
namespace {

Launcher embedding_launcher(const graph::Embedding& op, const Rows& out, Program& program) {
  const PackedMatrix& table = program.matrix(op.table);
  EmbeddingArgs args{.sampled_tokens = program.sampled_tokens(),
                     .layout = table.layout,
                     .table = table.strips,
                     .places = table.places,
                     .columns = table.columns,
                     .column_factors = table.column_factors,
                     .out = out};
  return [args](const Stream& stream, const Bucket& bucket) mutable {
    args.step = bucket.step;
    stream.launch("embedding",
                  {bucket.tokens, ceil_div(args.places, kElementwiseThreads), kElementwiseThreads},
                  args);
  };
}

Launcher norm_launcher(const graph::Norm& op, graph::Value value, const Rows& x, const Rows& out,
                       Allocator& constants) {
  const size_t size = op.weight.columns();
  NormArgs args{.size = u32(size),
                .epsilon = op.epsilon,
                .gains = constants.constant(size, [&] { return op.gains(); }),
                .x = x,
                .out = out};
  if (op.kind == graph::Norm::Kind::kLayer) {
    args.biases = constants.constant(size, [&] { return op.biases(); });
  }
  const size_t threads = std::min<size_t>(round_up(ceil_div(size, 4), 32), 1024);
  return [args, value, threads](const Stream& stream, const Bucket& bucket) mutable {
    args.rows = bucket.row_count(value.axis);
    stream.launch("row_norm",
                  {bucket.rows(value.axis), value.width / args.size, threads, kNormSharedBytes},
                  args);
  };
}

}  // namespace

Launcher elementwise_launcher(graph::Axis axis, const ElementwiseArgs& args, bool selects_outputs) {
  return [axis, own = args, selects_outputs](const Stream& stream, const Bucket& bucket) mutable {
    own.rows = bucket.row_count(axis);
    if (selects_outputs) own.select_outputs = bucket.step;
    stream.launch(
        "row_elementwise",
        {bucket.rows(axis), ceil_div(own.width, kElementwiseThreads), kElementwiseThreads}, own);
  };
}

void lower_row_op(const graph::Node& node, Program& program, GroupLaunchers& out) {
  const graph::Value value = program.graph().values[node.output];
  const Rows& result = program.rows_of(node.output);
  if (node.as<graph::Rope>() != nullptr) return lower_rope(node, program, out);
  if (const auto* embedding = node.as<graph::Embedding>()) {
    return out.launchers.push_back(embedding_launcher(*embedding, result, program));
  }
  const Rows& x = program.rows_of(node.inputs[0]);
  if (const auto* norm = node.as<graph::Norm>()) {
    return out.launchers.push_back(norm_launcher(*norm, value, x, result, program.constants()));
  }

  ElementwiseArgs args{.width = u32(value.width), .a = x, .out = result};
  if (node.inputs.size() > 1) args.b = program.rows_of(node.inputs[1]);
  const auto read_columns = [&](const auto& source_of) {
    args.columns = program.constants().constant(value.width, [&] {
      std::vector<uint32_t> columns(value.width);
      for (size_t i = 0; i < columns.size(); ++i) columns[i] = u32(source_of(i));
      return columns;
    });
  };
  const Overloaded describe{
      [&](const graph::Unary& op) { args.fn = op.fn; },
      [&](const graph::Glu& op) {
        args.fn = op.fn;
        args.clamp = op.clamp;
      },
      [&](const graph::Mul&) {
        if (program.graph().values[node.inputs[0]].width == 1)
          read_columns([](size_t) { return 0; });
      },
      [&](const graph::Scale& op) { args.factor = op.factor; },
      [&](const graph::Add&) { args.adds = true; },
      [&](const graph::Slice& op) { read_columns([&](size_t i) { return op.source_of(i); }); },
      [](const graph::SelectOutputs&) {},
      [&](const auto& /*other*/) { refuse("this op", &node); },
  };
  std::visit(describe, node.op);
  out.launchers.push_back(
      elementwise_launcher(value.axis, args, node.as<graph::SelectOutputs>() != nullptr));
}

}  // namespace isoline::backends::cuda
