#include <cmath>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {
namespace {

Launcher convolution_launcher(const graph::Node& node, const graph::Convolution& op,
                              Program& program) {
  const size_t channels = op.taps.rows();
  const size_t length = op.taps.columns();
  if (length > kConvolutionTokens) refuse("so many taps", node);
  const auto by_tap = [&] {
    const Matrix taps = transposed(op.taps.read_rows(0, channels));
    return std::vector(taps.values().begin(), taps.values().end());
  };
  ConvolutionArgs args{.state = program.state_layer(op.state),
                       .channels = u32(channels),
                       .length = u32(length),
                       .taps = program.constants().constant(length * channels, by_tap),
                       .x = program.rows_of(node.inputs[0]),
                       .out = program.rows_of(node.output)};
  return [args](const Stream& stream, const Bucket& bucket) mutable {
    constexpr size_t kMostParts = 32;
    args.state.step = bucket.step;
    const size_t longest = bucket.tokens - std::min(bucket.tokens, bucket.chunks) + 1;
    const size_t parts = std::min(ceil_div(longest, kConvolutionTokens), kMostParts);
    stream.launch("convolution", {bucket.chunks, parts * args.state.pieces_per_head, kStateThreads},
                  args);
  };
}

Launcher gated_delta_launcher(const graph::Group& group, const graph::GatedDelta& op,
                              Program& program) {
  const graph::Node& node = *group.nodes.back();
  if (op.key_size > kMaxDeltaKeySize) {
    refuse(fmt::format("linear attention with keys above {}", kMaxDeltaKeySize), node);
  }
  // Follows an input back through the slice that was fused in front of it.
  const auto input = [&](size_t index, size_t head_size) {
    const graph::ValueId value = node.inputs[index];
    const uint32_t width = u32(program.graph().values[value].width);
    const graph::Node* producer = group.producer(value);
    if (producer == nullptr) return SlicedRows{program.rows_of(value), width, 0, width};
    const auto [period, first, count] = std::get<graph::Slice>(producer->op);
    if (count % head_size != 0) refuse("heads that are not in consecutive columns", node);
    return SlicedRows{program.rows_of(producer->inputs[0]), u32(period), u32(first), u32(count)};
  };
  const size_t heads = op.value_heads();
  const auto size = static_cast<float>(op.key_size);
  GatedDeltaArgs args{
      .state = program.state_layer(op.state),
      .queries = input(0, op.key_size),
      .keys = input(1, op.key_size),
      .values = input(2, 1),
      .strengths = input(3, 1),
      .steps = input(4, 1),
      .key_size = u32(op.key_size),
      .value_size = u32(op.value_size),
      .columns = std::min(u32(round_up(op.value_size, 32)), kStateThreads),
      .group = u32(heads / op.key_heads),
      // A length is a root mean square times the root of the size.
      .epsilon = graph::GatedDelta::kEpsilon / size,
      .query_gain = 1 / size,
      .key_gain = 1 / std::sqrt(size),
      .rates = program.constants().constant(heads, [&] { return op.rates(); }),
      .step_biases = program.constants().constant(heads, [&] { return op.step_biases.read_all(); }),
      .out = program.rows_of(node.output)};

  const uint32_t keys = op.key_size <= 32 ? 32 : kMaxDeltaKeySize;
  LaunchShape shape{0, heads * args.state.pieces_per_head, 0,
                    gated_delta_shared_bytes(keys, args.columns)};
  return [=, kernel = fmt::format("gated_delta_{}", keys)](const Stream& stream,
                                                           const Bucket& bucket) mutable {
    args.state.step = bucket.step;
    shape.grid_x = bucket.chunks;
    const bool stages_ahead = bucket.tokens > bucket.chunks + size_t{2} * kDeltaTokens &&
                              2 * args.columns <= kStateThreads;
    shape.threads = size_t{args.columns} * (stages_ahead ? 2 : 1);
    stream.launch(kernel, shape, args);
  };
}

}  // namespace

void lower_recurrence(const graph::Group& group, Program& program, Launchers& out) {
  const graph::Node& node = *group.nodes.back();
  const auto* convolution = node.as<graph::Convolution>();
  out.push_back(convolution != nullptr
                    ? convolution_launcher(node, *convolution, program)
                    : gated_delta_launcher(group, std::get<graph::GatedDelta>(node.op), program));
}

}  // namespace isoline::backends::cuda
