#include "models/decoder.h"

namespace isoline::models {

// Phi-3 and Phi-4. Projections of one input are stored as one matrix.
Model phi3(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder(config);
  decoder.default_epsilon = 1e-5;
  decoder.rotary.share = 1;
  if (config.has("sliding_window")) {
    decoder.windows.assign(decoder.layers, dimension(config, "sliding_window"));
  }

  const size_t queries = decoder.heads * decoder.head_size;
  const size_t keys = decoder.kv_heads * decoder.head_size;
  decoder.projections = [=](Network& network, const std::string& name, ValueId x) {
    const size_t width = queries + 2 * keys;
    const ValueId all = network.linear(name + ".qkv_proj", x, width);
    return Projections{network.graph.slice(name + ".q", all, {width, 0, queries}),
                       network.graph.slice(name + ".k", all, {width, queries, keys}),
                       network.graph.slice(name + ".v", all, {width, queries + keys, keys})};
  };

  const size_t inner = dimension(config, "intermediate_size");
  decoder.mlp = [=](Network& network, const std::string& name, ValueId x) {
    graph::Builder& graph = network.graph;
    const ValueId both = network.linear(name + ".gate_up_proj", x, 2 * inner);
    const ValueId gate = graph.slice(name + ".gate", both, {2 * inner, 0, inner});
    const ValueId up = graph.slice(name + ".up", both, {2 * inner, inner, inner});
    const ValueId gated = graph.glu(name + ".gated", gate, up);
    return network.linear(name + ".down_proj", gated, graph.width(x));
  };
  return decoder.build(weights);
}

}  // namespace isoline::models
