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

ValueId Network::router_linear(const std::string& name, ValueId x, size_t outputs, bool bias) {
  graph::Linear op{weights.take_matrix(
      {name, checkpoint::Module::Role::kProjection, outputs, graph.width(x), Plain::kUsually})};
  if (bias) op.bias = weights.take_vector(name + ".bias", outputs);
  op.is_router = true;
  return graph.linear(name, x, std::move(op));
}

ValueId Network::norm(const std::string& name, ValueId x, std::optional<size_t> size) {
  const size_t span = size.value_or(graph.width(x));
  graph::Norm op{weights.take_vector(name + ".weight", span), epsilon, norm_offset, norm_kind};
  if (norm_bias) op.bias = weights.take_vector(name + ".bias", span);
  return graph.norm(name, x, std::move(op));
}

ValueId Network::normalize(const std::string& name, ValueId x, std::optional<size_t> size) {
  Matrix ones(1, size.value_or(graph.width(x)));
  std::ranges::fill(ones.values(), 1.0F);
  return graph.norm(name, x, {checkpoint::weight_of(name + ".ones", std::move(ones)), epsilon});
}

ValueId Network::gated_mlp(const std::string& name, ValueId x, size_t width, bool bias) {
  const ValueId gate = linear(name + ".gate_proj", x, width, bias);
  const ValueId up = linear(name + ".up_proj", x, width, bias);
  const ValueId inner = graph.glu(name + ".gate_up", gate, up, {activation});
  return linear(name + ".down_proj", inner, graph.width(x), bias);
}

ValueId Network::constant(const std::string& name, size_t size) {
  return graph.position_embedding(name, {weights.take_vector(name, size)});
}

ValueId Network::scale(const std::string& name, ValueId x, double factor) {
  return factor == 1 ? x : graph.scale(name, x, {static_cast<float>(factor)});
}

ValueId Network::part(const std::string& name, ValueId x, size_t index, size_t parts) {
  const size_t size = graph.width(x) / parts;
  return graph.slice(name, x, {graph.width(x), index * size, size});
}

}  // namespace isoline::models
