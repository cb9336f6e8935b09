#include "models/blocks/delta_net.h"

#include <fmt/core.h>

#include "models/blocks/config.h"

namespace isoline::models {
namespace {

// The columns of the queries, keys and values of one stretch of key heads, which are side by side.
struct Stretch {
  size_t keys;
  size_t values;

  size_t width() const { return 2 * keys + values; }
};

// The stored taps are those of all the queries, then all the keys, then all the values.
Weight in_stretches(const Weight& taps, Stretch stretch) {
  const size_t count = taps.rows() / stretch.width();
  if (count == 1) return taps;
  const size_t row_bytes = taps.columns() * size_of(taps.dtype());
  const auto read = [=](size_t first, std::span<std::byte> out) {
    std::vector<std::byte> stored;
    taps.read_rows(0, taps.rows(), taps.dtype(), stored);
    for (size_t row = first / taps.columns(); !out.empty(); ++row, out = out.subspan(row_bytes)) {
      const size_t part = std::min<size_t>(row % stretch.width() / stretch.keys, 2);
      const size_t source = part * (count - 1) * stretch.keys + row % stretch.width() +
                            row / stretch.width() * (part < 2 ? stretch.keys : stretch.values);
      std::copy_n(&stored[source * row_bytes], row_bytes, out.begin());
    }
  };
  return {taps.name(), taps.dtype(), taps.rows(), taps.columns(), read};
}

}  // namespace

DeltaNet::DeltaNet(const JsonFields& config, size_t layers)
    : key_heads(at_most(config, "linear_num_key_heads", 16, kMaxHeads)),
      value_heads(at_most(config, "linear_num_value_heads", 32, kMaxHeads)),
      key_size(at_most(config, "linear_key_head_dim", 128, kMaxHeadSize)),
      value_size(at_most(config, "linear_value_head_dim", 128, kMaxHeadSize)),
      taps(at_most(config, "linear_conv_kernel_dim", 4, kMaxTaps)) {
  if (value_heads % key_heads != 0) {
    config.reject("linear_num_key_heads",
                  fmt::format("is {}, which does not divide {} heads", key_heads, value_heads));
  }
  require_silu(config);
  const auto type = config.get<std::string>("output_gate_type", "silu");
  if (type != "silu" && type != "swish") config.reject("output_gate_type", "must be silu");
  if (const auto types = layer_types(config, layers, "linear_attention")) {
    in_layer = *types;
    return;
  }
  const size_t interval = dimension(config, "full_attention_interval", 4);
  for (size_t i = 0; i < layers; ++i) in_layer.push_back((i + 1) % interval != 0);
}

ValueId DeltaNet::operator()(Network& network, const std::string& name, ValueId x) const {
  graph::Builder& graph = network.graph;
  const size_t stretches = interleaved ? key_heads : 1;
  const Stretch stretch{key_heads / stretches * key_size, value_heads / stretches * value_size};
  const size_t channels = stretches * stretch.width();
  const size_t values = value_heads * value_size;

  ValueId qkv = 0;
  ValueId z = 0;
  graph::DeltaInputs inputs{};
  if (interleaved) {
    const ValueId qkvz = network.linear(name + ".in_proj_qkvz", x, channels + values);
    const ValueId ba = network.router_linear(name + ".in_proj_ba", x, 2 * value_heads);
    const size_t period = stretch.width() + stretch.values;
    const size_t group = value_heads / key_heads;
    qkv = graph.slice(name + ".qkv", qkvz, {period, 0, stretch.width()});
    z = graph.slice(name + ".z", qkvz, {period, stretch.width(), stretch.values});
    inputs.strengths = graph.slice(name + ".b", ba, {2 * group, 0, group});
    inputs.steps = graph.slice(name + ".a", ba, {2 * group, group, group});
  } else {
    qkv = network.linear(name + ".in_proj_qkv", x, channels);
    z = network.linear(name + ".in_proj_z", x, values);
    inputs.strengths = network.router_linear(name + ".in_proj_b", x, value_heads);
    inputs.steps = network.router_linear(name + ".in_proj_a", x, value_heads);
  }

  const Weight stored = network.weights.take_tensor(name + ".conv1d.weight", {channels, 1, taps});
  qkv = graph.convolution(name + ".conv1d", qkv, in_stretches(stored, stretch));
  inputs.queries = graph.slice(name + ".q", qkv, {stretch.width(), 0, stretch.keys});
  inputs.keys = graph.slice(name + ".k", qkv, {stretch.width(), stretch.keys, stretch.keys});
  inputs.values =
      graph.slice(name + ".v", qkv, {stretch.width(), 2 * stretch.keys, stretch.values});
  const Weight log_rates = network.weights.take_vector(name + ".A_log", value_heads);
  const Weight step_biases = network.weights.take_vector(name + ".dt_bias", value_heads);
  ValueId y = graph.gated_delta(name, inputs, key_heads, log_rates, step_biases);

  // Of all the model's norms, this one alone has no offset.
  const Weight gains = network.weights.take_vector(name + ".norm.weight", value_size);
  y = graph.norm(name + ".norm", y, {gains, network.epsilon});
  return network.linear(name + ".out_proj", graph.glu(name + ".gated", z, y, {gate}),
                        graph.width(x));
}

}  // namespace isoline::models
