#include "models/blocks/network.h"

namespace isoline::models {

Weight Network::matrix(const std::string& name, size_t rows, size_t columns) const {
  return weights.take_matrix({name, checkpoint::Module::Role::kProjection, rows, columns, plain});
}

ValueId Network::linear(const std::string& name, ValueId x, size_t outputs, bool bias) {
  graph::Linear op{matrix(name, outputs, graph.width(x))};
  if (bias) op.bias = weights.take_vector(name + ".bias", outputs);
  return graph.linear(name, x, std::move(op));
}

ValueId Network::router_linear(const std::string& name, ValueId x, size_t outputs) {
  Weight weight = weights.take_matrix(
      {name, checkpoint::Module::Role::kProjection, outputs, graph.width(x), Plain::kUsually});
  return graph.linear(name, x, {.weight = std::move(weight), .is_router = true});
}

ValueId Network::norm(const std::string& name, ValueId x, std::optional<size_t> size) {
  const Weight gains = weights.take_vector(name + ".weight", size.value_or(graph.width(x)));
  return graph.norm(name, x, {gains, epsilon, norm_offset});
}

ValueId Network::swiglu(const std::string& name, ValueId x, size_t width, bool bias) {
  const ValueId gate = linear(name + ".gate_proj", x, width, bias);
  const ValueId up = linear(name + ".up_proj", x, width, bias);
  return linear(name + ".down_proj", graph.glu(name + ".gate_up", gate, up), graph.width(x), bias);
}

}  // namespace isoline::models
