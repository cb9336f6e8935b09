#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/weight.h"

// What a model computes, with nothing of how: no batch, number format, layout or device.
namespace isoline::graph {

using checkpoint::Weight;

// Every value is a matrix. Its rows are the tokens of all the sequences in a step, or just those
// whose logits are wanted.
enum class Axis : uint8_t { kTokens, kOutputs };

struct Value {
  Axis axis = Axis::kTokens;
  size_t width = 0;
};
using ValueId = size_t;

// Element j of a head and element j + frequencies.size() turn by position * frequencies[j].
struct Rotary {
  std::vector<float> frequencies;
  float amplitude = 1;
};

// What an adapter makes of the product y of an embedding or a linear, before any bias:
// (y + up * (scale * down(x))) * gains, where `down` is an op of the same kind.
struct LowRank {
  Weight down;
  Weight up;
  float scale;
  std::vector<float> gains;  // By channel; empty for ones.
};

// () -> the table's row for each token
struct Embedding {
  Weight table;
  std::optional<LowRank> low_rank;
};

// (x) -> x / sqrt(mean(x^2) + epsilon) * weight, over each run of weight.columns() elements
struct RmsNorm {
  Weight weight;
  float epsilon;
};

// (x) -> x * transpose(weight) + bias
struct Linear {
  Weight weight;
  std::optional<Weight> bias;
  std::optional<LowRank> low_rank;
};

// (x) -> each head of x, turned by its token's position
struct Rope {
  std::shared_ptr<const Rotary> rotary;
  size_t head_size;
};

// (queries, keys, values) -> causal attention over the sequence so far. Adds to the cache.
struct Attention {
  size_t cache;  // Index into Graph::caches.
  size_t heads;
  float scale;
  std::optional<size_t> window;  // How many keys a token sees, its own included.

  size_t first_visible(size_t position) const {
    return window && position >= *window ? position + 1 - *window : 0;
  }
};

// (gate, up) -> silu(gate) * up
struct SwiGlu {};

// (a, b) -> a + b
struct Add {};

// (x) -> the rows of x whose logits are wanted
struct SelectOutputs {};

using Op = std::variant<Embedding, RmsNorm, Linear, Rope, Attention, SwiGlu, Add, SelectOutputs>;

struct Node {
  std::string name;  // The module's path in the checkpoint, such as model.layers.3.mlp.up_proj.
  Op op;
  std::vector<ValueId> inputs;
  ValueId output;
  std::optional<size_t> layer;

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
};

// State that a sequence carries from step to step: a key and a value per token and head.
struct KvCache {
  size_t heads;
  size_t head_size;
  checkpoint::CacheScales scales;
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // In the order of execution.
  std::vector<KvCache> caches;
  ValueId logits = 0;

  size_t vocabulary_size() const;
};

// Such as "rms_norm".
std::string_view name_of(const Op& op);

// The table of an embedding or the weight of a linear, else null.
const Weight* matrix_of(const Node& node);

// The embedding tables and projections, each once however often it is used.
std::vector<Weight> matrices_of(const Graph& graph);

// For each value, the nodes that read it.
std::vector<std::vector<const Node*>> readers_of(const Graph& graph);

// Whether a value with these readers only ever enters products, and so may be stored rounded.
bool only_enters_products(const std::vector<const Node*>& readers);

}  // namespace isoline::graph
