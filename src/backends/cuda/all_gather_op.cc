#include "backends/cuda/program.h"
#include "backends/cuda/rank_exchange.h"

namespace isoline::backends::cuda {

// A rank's message is its rows, without padding. What only enters matmuls travels rounded.
void lower_all_gather(const graph::Node& node, Program& program, Launchers& out) {
  const auto& op = std::get<graph::AllGather>(node.op);
  const auto [axis, received_width] = program.graph().values[node.output];
  const size_t own_width = node.inputs.empty() ? 0 : program.graph().values[node.inputs[0]].width;
  const DType type = op.feeds_matmuls ? program.precision().rounding.operands : DType::kF32;
  const size_t most_rows = program.most_rows(node.output);

  const Rows outbox{program.scratch(most_rows * own_width * size_of(type)),
                    u32(own_width * size_of(type)), type};
  if (own_width > 0) {
    out.push_back(elementwise_launcher(
        axis, {.width = u32(own_width), .a = program.rows_of(node.inputs[0]), .out = outbox}));
  }

  std::vector<Share> shares;
  std::vector<size_t> widths;  // Of each sender's rows. A rank that only sends knows just its own.
  size_t all_widths = 0;
  for (const auto [first, count] : op.shares) {
    shares.push_back({u32(first), u32(count), u32(all_widths)});
    const size_t sent = op.by_token ? std::min<size_t>(count, 1) * received_width
                                    : received_width / op.period * count;
    all_widths += widths.emplace_back(received_width > 0 ? sent : own_width);
  }
  std::byte* inbox =
      program.scratch(received_width > 0 ? most_rows * all_widths * size_of(type) : 0);
  out.emplace_back([=, axis = axis, from = op.from, to = op.to, ranks = program.site().ranks](
                       const Stream& /*stream*/, const Bucket& bucket) {
    std::vector<size_t> sizes = widths;
    for (size_t& size : sizes) size *= bucket.rows(axis) * size_of(type);
    if (bucket.rows(axis) > 0) ranks->exchange(from, to, sizes, outbox.data, inbox);
  });

  const GatherArgs args{
      .shares = program.constants().constant(shares.size(), [&] { return shares; }),
      .period = u32(op.period),
      .width = u32(received_width),
      .by_token = op.by_token,
      .messages = inbox,
      .type = type,
      .out = program.rows_of(node.output)};
  out.push_back(row_launcher("gather", axis, across(received_width), args));
}

}  // namespace isoline::backends::cuda
