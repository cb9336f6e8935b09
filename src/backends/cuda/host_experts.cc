// --cpu-moe: a group of experts becomes a graph of its own, which the CPU backend runs.

#include "backends/cuda/device_adapter.h"

namespace isoline::backends::cuda {
namespace {

constexpr size_t kHostRows = 256;  // At a time. Each group has working space for so many.

// Its features are the group's inputs, side by side.
graph::Graph graph_of(const graph::Group& group, const Program& program) {
  graph::Graph own;
  std::map<graph::ValueId, graph::ValueId> ids;
  const auto adopt = [&](graph::ValueId id) {
    own.values.push_back({graph::Axis::kTokens, program.graph().values[id].width});
    return ids[id] = own.values.size() - 1;
  };
  for (size_t first = 0; const graph::ValueId input : group.inputs) {
    const size_t width = program.graph().values[input].width;
    own.nodes.push_back({"input", graph::Input{first, width}, {}, adopt(input)});
    first += width;
  }
  for (const graph::Node* original : group.nodes) {
    graph::Node& node = own.nodes.emplace_back(*original);
    node.op = with_experts(node.op, [&](graph::Node& expert) {
      expert.output = adopt(expert.output);
      graph::Weight& weight = std::get<graph::Linear>(expert.op).weight;
      // The CPU itself rounds only to BF16.
      if (program.precision().rounding.weights == DType::kF16)
        weight = weight.rounded_to(DType::kF16);
    });
    for (graph::ValueId& input : node.inputs) input = ids.at(input);
    node.output = adopt(node.output);
  }
  const graph::ValueId result = own.nodes.back().output;
  own.logits = own.values.size();
  own.values.push_back({graph::Axis::kOutputs, own.values[result].width});
  own.nodes.push_back({"output", graph::SelectOutputs{}, {result}, own.logits});
  return own;
}

Matrix inputs_of(const graph::Group& group, const Program& program, size_t rows) {
  std::vector<Matrix> parts;
  size_t width = 0;
  for (const graph::ValueId input : group.inputs) {
    width += parts.emplace_back(read_value(program, input, rows)).columns();
  }
  Matrix all(rows, width);
  for (size_t row = 0; row < rows; ++row) {
    auto next = all.row(row).begin();
    for (const Matrix& part : parts) next = std::ranges::copy(part.row(row), next).out;
  }
  return all;
}

Step step_over(const Matrix& inputs, Range rows, std::vector<AdapterRun> runs,
               const graph::Group& group) {
  if (runs.empty()) runs.push_back({rows, nullptr});
  Step step;
  for (const auto& [own, adapter] : runs) {
    const size_t first = std::max(own.first, rows.first);
    const size_t end = std::min(own.end(), rows.end());
    if (first >= end) continue;
    step.add(std::vector<TokenId>(end - first), 0, {}, end - first,
             adapter != nullptr ? adapter->on_host(group) : nullptr);
  }
  for (size_t row = rows.first; row < rows.end(); ++row)
    step.features.push_back(inputs.row(row).data());
  return step;
}

void write_rows(const Stream& stream, MatrixView rows, const Rows& to) {
  std::vector<std::byte> bytes(rows.rows * to.stride);
  for (size_t row = 0; row < rows.rows; ++row) {
    std::vector<float> values(rows.row(row).begin(), rows.row(row).end());
    for (float& value : values) value = to.rounds_to_bf16 ? round_to(DType::kBf16, value) : value;
    narrow(values, to.type, &bytes[row * to.stride]);
  }
  stream.upload(to.data, bytes);
}

}  // namespace

void lower_host_experts(const graph::Group& group, Program& program, GroupLaunchers& out) {
  const graph::ValueId result = group.outputs[0];
  const size_t most = std::min(kHostRows, program.most_rows(result));
  Backend* host = program.load_on_host(group, graph_of(group, program),
                                       {.dtype = program.options().dtype,
                                        .capacity{most, most},
                                        .activation_bits = program.options().activation_bits});
  out.needs_host = true;
  out.launchers.emplace_back([=, &group, &program](const Stream& stream, const Bucket& bucket) {
    const graph::Axis axis = program.graph().values[result].axis;
    const Matrix inputs = inputs_of(group, program, bucket.rows(axis));
    for (size_t first = 0; first < inputs.rows(); first += most) {
      const Range rows{first, std::min(most, inputs.rows() - first)};
      write_rows(stream, host->run(step_over(inputs, rows, bucket.runs(axis), group), {}),
                 shifted(program.rows_of(result), first));
    }
  });
}

}  // namespace isoline::backends::cuda
