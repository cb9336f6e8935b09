#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/activation_fn.h"
#include "base/range.h"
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

struct Node;

// Pair j of a head's elements turns by position * frequencies[j]. Any elements after the pairs stay
// as they are.
struct Rotary {
  std::vector<float> frequencies;
  float amplitude = 1;
  // Which of a token's coordinates each frequency takes as its position. Empty for the first.
  std::vector<uint8_t> axes;

  // Between the two elements of a pair, if that is less than the number of pairs.
  std::optional<size_t> short_distance;

  size_t axis_of(size_t frequency) const { return axes.empty() ? 0 : axes[frequency]; }
  size_t distance() const { return short_distance.value_or(frequencies.size()); }
  size_t first_of(size_t pair) const { return pair + pair / distance() * distance(); }
};

// What an adapter makes of the matmul y of an embedding or a linear, before any bias:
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
  size_t first_token = 0;  // A shard has only some tokens. The rows of the others are undefined.
};

// () -> the table's row for each token's position. A table of one row is a constant.
struct PositionEmbedding {
  Weight table;
  size_t positions_per_row = 1;

  size_t row_at(size_t position) const {
    return std::min(position / positions_per_row, table.rows() - 1);
  }
};

// A token may come with *features*: a row of floats, such as a patch's pixels.
// () -> some of each token's features
struct Input {
  size_t first;
  size_t width;
};

// (x) -> x, but where a token has features, those from `first` on replace it or are added to it
struct Inject {
  size_t first;
  bool replaces;
};

// (x) -> x / sqrt(mean(x^2) + epsilon) * (weight + offset) + bias, over each span of
// weight.columns() elements. A layer norm first takes the mean off x.
struct Norm {
  enum class Kind : uint8_t { kRms, kLayer };

  Weight weight;
  float epsilon;
  float offset = 0;
  Kind kind = Kind::kRms;
  std::optional<Weight> bias;  // Only for a layer norm.

  std::vector<float> gains() const;
  std::vector<float> biases() const;  // Zeros, if it has none.
};

// (x) -> x * transpose(weight) + bias
struct Linear {
  Weight weight;
  std::optional<Weight> bias;
  std::optional<LowRank> low_rank;
  bool is_router = false;  // A router's or a gate's few outputs are not worth quantizing.
  bool is_lm_head = false;
};

// (x) -> for each head of x, its `copied` columns, and then its `multiplied` ones times a matrix of
// its own. Latent attention enters and leaves its latent space this way.
struct HeadLinear {
  std::vector<Weight> matrices;  // By head, and never quantized.
  size_t head_size;
  Range multiplied;
  Range copied;

  size_t output_size() const { return copied.count + matrices.front().rows(); }
};

// (x) -> each head of x, turned by its token's position
struct Rope {
  std::shared_ptr<const Rotary> rotary;
  size_t head_size;
};

// (queries, keys, values) -> attention over the sequence so far. Adds to the cache, where layers
// that share their keys and values write the same again.
struct Attention {
  size_t cache;  // Index into Graph::caches.
  size_t heads;
  float scale;
  std::optional<size_t> window;  // A token sees the keys that are nearer than this.
  bool causal = true;  // If not, it sees later keys too, and its chunk must be the whole sequence.
  bool sees_whole_images = false;  // Though causal, a token sees the rest of its own image.
  std::optional<Weight> sinks;     // By head, the score of one more key, whose value is zero.

  size_t first_visible(size_t position) const {
    return window && position >= *window ? position + 1 - *window : 0;
  }
  size_t end_of_visible(size_t position, size_t end_of_chunk, size_t rest_of_image) const {
    if (causal) return position + 1 + (sees_whole_images ? rest_of_image : 0);
    return window ? std::min(position + *window, end_of_chunk) : end_of_chunk;
  }
};

// (x) -> silu of each channel's causal convolution. The last tap meets the token itself.
struct Convolution {
  size_t state;  // Index into Graph::states.
  Weight taps;   // A row for each channel.
};

// (queries, keys, values, b, a) -> Gated DeltaNet. Each value head has a matrix S, at first zero,
// and the query q and key k of its group, both scaled to a length of 1. For each token:
//
//   S *= exp(-exp(log_rate) * softplus(a + step_bias))
//   S += k * transpose(sigmoid(b) * (v - transpose(S) * k))
//   result = transpose(S) * q / sqrt(key_size)
struct GatedDelta {
  static constexpr float kEpsilon = 1e-6F;  // Added to a squared length.

  size_t state;
  size_t key_heads;
  size_t key_size;
  size_t value_size;
  Weight log_rates;  // By value head, as are the step biases.
  Weight step_biases;

  size_t value_heads() const { return log_rates.columns(); }
  size_t key_head_of(size_t head) const { return head / (value_heads() / key_heads); }
  std::vector<float> rates() const;  // The same bits on every machine.
};

// (logits) -> *routes*: the numbers of the experts with the largest logits, in ascending order, and
// then their scores. Of equal logits the first wins.
struct TopKRouter {
  enum class Scoring : uint8_t { kSoftmax, kIdentity };
  static constexpr float kEpsilon = 1e-20F;  // Added to the sum that renormalizes.

  size_t top_k;
  bool renormalize;  // So that the chosen experts' scores add up to 1.
  Scoring scoring = Scoring::kSoftmax;
  std::optional<Weight> bias;  // Added to the logits for choosing, and not for scoring.
  // Experts are chosen only from the groups whose two largest logits add up to the most.
  size_t groups = 1;
  size_t top_groups = 1;
  // Both multiply the scores at the end.
  float scale = 1;
  std::optional<Weight> expert_scales;

  std::vector<float> biases(size_t experts) const;  // Zeros, if it has none.
  std::vector<float> factors(size_t experts) const;
};

// A linear for each expert. These nodes are not among the graph's own, and have no inputs.
using Experts = std::shared_ptr<const std::vector<Node>>;

// (x, routes) -> what each of the token's experts makes of x, side by side
struct Dispatch {
  Experts experts;
};

// (x, routes) -> the sum of what each of the token's experts makes of its own part of x, times its
// share
struct Combine {
  Experts experts;
};

// (x) -> `count` columns of every `period`, from the one at `first`
struct Slice {
  size_t period;
  size_t first;
  size_t count;

  size_t source_of(size_t column) const { return column / count * period + first + column % count; }
};

// (x) -> fn(x)
struct Unary {
  ActivationFn fn;
};

// (gate, up) -> fn(min(gate, clamp)) * (min(max(up, -clamp), clamp) + up_offset). By default,
// SwiGLU.
struct Glu {
  ActivationFn fn = ActivationFn::kSilu;
  float clamp = INFINITY;
  float up_offset = -0.0F;  // Adding this zero changes no bit.
};

// (x) -> min(max(x, low), high), each of which has one element
struct Clamp {
  Weight low;
  Weight high;
};

// (a, b) -> a * b. An `a` of one column holds for the whole row.
struct Mul {};

// (x) -> x * factor
struct Scale {
  float factor;
};

// (a, b) -> a + b
struct Add {};

// (x) -> the rows of x whose logits are wanted
struct SelectOutputs {};

// (x) -> each of those rows, with the `count` - 1 after it at its side
struct PatchMerge {
  size_t count;
};

// (a, b, ...) -> all of them, side by side
struct Concat {};

// (this rank's share, if it has one) -> the whole value; or no columns, on a rank that is not `to`
struct AllGather {
  Range from;  // The ranks that send, and those that receive.
  Range to;
  std::vector<Range> shares;  // Each sender's columns of every `period`.
  size_t period;
  bool by_token;  // The shares are tokens instead, and a row comes whole from its token's rank.
  bool feeds_matmuls;  // And nothing else, in the whole graph.
};

using Op =
    std::variant<Embedding, PositionEmbedding, Input, Inject, Norm, Linear, HeadLinear, Rope,
                 Attention, Convolution, GatedDelta, TopKRouter, Dispatch, Combine, Slice, Unary,
                 Glu, Clamp, Mul, Scale, Add, SelectOutputs, PatchMerge, Concat, AllGather>;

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
  size_t group = 0;        // Index into Graph::cache_groups.
  bool is_latent = false;  // Its values are its keys.
};

// Layers that keep their keys and values in the same blocks. With a window, they need only the
// blocks that it has not passed.
struct CacheGroup {
  std::optional<size_t> window;
};

// State whose size does not grow with the sequence, and which cannot be rewound: matrices of
// floats.
struct RecurrentState {
  size_t heads;
  size_t rows;
  size_t columns;

  size_t bytes() const { return heads * rows * columns * sizeof(float); }
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // In the order of execution.
  std::vector<KvCache> caches;
  std::vector<CacheGroup> cache_groups{CacheGroup()};
  std::vector<RecurrentState> states;
  ValueId logits = 0;
  std::optional<ValueId> hidden;  // A second result, which keeps its rows.

  size_t vocabulary_size() const;
  // The node that makes the logits, but for any elementwise ops after it.
  const Node& head() const;
};

template <typename... Ops>
bool is_one_of(const Op& op) {
  return (std::holds_alternative<Ops>(op) || ...);
}

// The table of an embedding or the weight of a linear, else null.
const Weight* matrix_of(const Node& node);

// The experts of a dispatch or a combine, else none.
std::span<const Node> experts_of(const Op& op);
// Those experts, else the node itself.
std::span<const Node> linears_of(const Node& node);

// The same op, with edit(node) applied to a copy of each of its experts.
Op with_experts(Op op, const std::function<void(Node&)>& edit);

// The graph's nodes, each followed by its experts.
std::vector<const Node*> all_nodes(const Graph& graph);

// The embedding tables and projections, each once however often it is used.
std::vector<Weight> matrices_of(const Graph& graph);

// For each value, the nodes that read it.
std::vector<std::vector<const Node*>> readers_of(const Graph& graph);

// If not, a sequence must be computed whole, in one step.
bool is_causal(const Graph& graph);

// If so, a step must not end within an image.
bool sees_whole_images(const Graph& graph);

// The most experts that any op takes a token to; 1 if there are none.
size_t largest_top_k(const Graph& graph);

// How many of a token's features the graph reads.
size_t feature_width(const Graph& graph);

// Whether a value with these readers only ever enters matmuls, and so may be stored rounded.
bool only_feeds_matmuls(ValueId value, const std::vector<const Node*>& readers);
// The same for each value, with an all-gather as its ranks have agreed.
std::vector<bool> rounded_values(const Graph& graph);

}  // namespace isoline::graph
