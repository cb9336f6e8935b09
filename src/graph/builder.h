#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace isoline::graph {

struct AttentionOptions {
  size_t head_size;
  std::optional<size_t> window;
  checkpoint::CacheScales cache_scales;
  bool causal = true;
  std::optional<double> scale;  // Of the scores, if that is not 1 / sqrt(head_size).
  bool sees_whole_images = false;
  std::optional<Weight> sinks;
};

struct DeltaInputs {
  ValueId queries;
  ValueId keys;
  ValueId values;
  ValueId strengths;  // b
  ValueId steps;      // a
};

struct Expert {
  std::string name;
  Weight weight;
  std::optional<Weight> bias;
};

// Appends ops to a graph, and refuses any whose shapes do not fit.
class Builder {
 public:
  size_t width(ValueId value) const { return graph_.values[value].width; }

  // The layer that the ops appended from here on belong to.
  void set_layer(std::optional<size_t> layer) { layer_ = layer; }

  ValueId embedding(std::string name, Embedding op);
  ValueId position_embedding(std::string name, PositionEmbedding op);
  ValueId input(std::string name, Input op);
  ValueId inject(std::string name, ValueId x, Inject op);
  ValueId norm(std::string name, ValueId x, Norm op);
  ValueId linear(std::string name, ValueId x, Linear op);
  ValueId head_linear(std::string name, ValueId x, HeadLinear op);
  ValueId rope(std::string name, ValueId x, Rope op);
  // Also declares the cache that the op needs, unless an earlier one has these keys and values.
  ValueId attention(std::string name, ValueId queries, ValueId keys, ValueId values,
                    const AttentionOptions& options);
  // The recurrent ops also declare their states.
  ValueId convolution(std::string name, ValueId x, Weight taps);
  ValueId gated_delta(std::string name, const DeltaInputs& inputs, size_t key_heads,
                      Weight log_rates, Weight step_biases);
  ValueId route(std::string name, ValueId logits, TopKRouter op);
  ValueId dispatch(std::string name, ValueId x, ValueId routes, std::vector<Expert> experts);
  ValueId combine(std::string name, ValueId x, ValueId routes, std::vector<Expert> experts);
  ValueId slice(std::string name, ValueId x, Slice op);
  ValueId unary(std::string name, ValueId x, Unary op);
  ValueId glu(std::string name, ValueId gate, ValueId up, Glu op = {});
  ValueId clamp(std::string name, ValueId x, Clamp op);
  ValueId mul(std::string name, ValueId a, ValueId b);
  ValueId scale(std::string name, ValueId x, Scale op);
  ValueId add(std::string name, ValueId a, ValueId b);
  ValueId select_outputs(std::string name, ValueId x);
  ValueId patch_merge(std::string name, ValueId x, PatchMerge op);
  ValueId concat(std::string name, std::vector<ValueId> parts);

  Graph finish(ValueId logits);

 private:
  ValueId append(std::string name, Op op, std::vector<ValueId> inputs, Value output);
  size_t cache_for(ValueId keys, ValueId values, const AttentionOptions& options);
  Experts adopt(const std::string& name, ValueId routes, size_t inputs,
                std::vector<Expert> experts);
  void check_same_rows(const std::string& name, ValueId a, ValueId b) const;
  void check_alike(const std::string& name, ValueId a, ValueId b) const;
  void check_has_all_tokens(const std::string& name, ValueId x) const;

  Graph graph_;
  std::optional<size_t> layer_;
};

}  // namespace isoline::graph
