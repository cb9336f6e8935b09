#include "graph/stacked_lora.h"

#include <algorithm>

#include "base/error.h"

namespace isoline::graph {
namespace {

using Banks = std::vector<std::span<const Node>>;  // One above the other in their stack.

// Element (i, j) is that of `source` at first + i * row_step + j * column_step.
struct Strides {
  size_t first;
  size_t row_step;
  size_t column_step;
};

Weight strided(const Weight& source, const Matrix& values, size_t rows, size_t columns,
               Strides at) {
  auto bytes = std::make_shared<std::vector<std::byte>>(rows * columns * size_of(source.dtype()));
  std::vector<float> picked(rows * columns);
  for (size_t i = 0; i < picked.size(); ++i) {
    picked[i] =
        values.values()[at.first + i / columns * at.row_step + i % columns * at.column_step];
  }
  narrow(picked, source.dtype(), bytes->data());
  return checkpoint::HeldTensor{source.dtype(), {rows, columns}, bytes}.as_weight(source.name());
}

// lora_A is [experts][rank][inputs], and lora_B is [outputs][rank][experts]. peft before 0.19.1
// took the inputs for the outputs, unless the stack is transposed. The experts with biases are
// gpt-oss's, whose stacks are transposed and interleave their banks.
void bind_stack(const Banks& banks, const std::string& parameter,
                const checkpoint::PeftConfig& config, checkpoint::AdapterModule& module,
                std::map<std::string, LoraDelta>& deltas) {
  const size_t experts = banks[0].size();
  const size_t inputs = matrix_of(banks[0][0])->columns();
  const size_t width = matrix_of(banks[0][0])->rows();
  const size_t outputs = banks.size() * width;
  const size_t rank = config.rank(parameter);
  if (rank == 0) fail("its config gives {} a rank of 0", parameter);
  const bool is_interleaved = banks[0][0].as<Linear>()->bias.has_value();
  const size_t step = is_interleaved ? banks.size() : 1;
  const bool swapped = inputs == outputs ? config.transposes_experts && !is_interleaved
                                         : module.has("lora_A", {experts * rank, outputs});
  const Weight a = module.take("lora_A", {experts * rank, swapped ? outputs : inputs});
  const Weight b = module.take("lora_B", {swapped ? inputs : outputs, rank * experts});
  const Matrix from_a = a.read_rows(0, a.rows());
  const Matrix from_b = b.read_rows(0, b.rows());

  for (size_t expert = 0; expert < experts; ++expert) {
    const size_t in_a = expert * rank * a.columns();
    const Weight down = swapped ? strided(b, from_b, rank, inputs, {expert, experts, b.columns()})
                                : strided(a, from_a, rank, inputs, {in_a, inputs, 1});
    for (size_t bank = 0; bank < banks.size(); ++bank) {
      const size_t row = is_interleaved ? bank : bank * width;
      const Weight up = swapped
                            ? strided(a, from_a, width, rank, {in_a + row, step, outputs})
                            : strided(b, from_b, width, rank,
                                      {row * b.columns() + expert, step * b.columns(), experts});
      deltas[banks[bank][expert].name].low_rank = {down, up,
                                                   static_cast<float>(config.scale(parameter))};
    }
  }
}

}  // namespace

std::map<std::string, LoraDelta> bind_stacked_experts(const Graph& graph,
                                                      const checkpoint::PeftConfig& config,
                                                      const std::string& wrappers,
                                                      checkpoint::AdapterModules& modules) {
  std::map<std::string, LoraDelta> deltas;
  Banks gate_up;
  for (const Node& node : graph.nodes) {
    if (node.as<Dispatch>() != nullptr) gate_up.push_back(experts_of(node.op));
    if (node.as<Combine>() == nullptr) continue;
    const std::string_view name = checkpoint::without_wrappers(node.name);
    const std::string experts(name.substr(0, name.rfind('.')));
    // peft wraps the module once for each stack, and the last wrapper is the outermost.
    std::string wrapped = experts;
    for (const auto& [stack, banks] : {std::pair(".down_proj", Banks{experts_of(node.op)}),
                                       {".gate_up_proj", std::exchange(gate_up, {})}}) {
      const std::string parameter = wrappers + experts + stack;
      if (!config.targets_parameter(parameter)) continue;
      if (config.use_dora || config.lora_bias) {
        fail("use_dora and lora_bias cannot be combined with target_parameters");
      }
      if (!modules.contains(wrapped)) {
        fail("its config targets {}, but it has no tensors for that; is it another model's?",
             parameter);
      }
      bind_stack(banks, parameter, config, modules.at(wrapped), deltas);
      wrapped += ".base_layer";
    }
  }
  return deltas;
}

}  // namespace isoline::graph
