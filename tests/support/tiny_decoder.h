#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "checkpoint/dummy.h"
#include "graph/builder.h"

namespace isoline::test {

struct MoEShape {
  size_t experts = 0;  // None for a plain MLP.
  size_t top_k = 2;
  size_t width = 13;
  bool renormalize = true;
  bool shared = false;  // The plain MLP is then an expert that all tokens take.
};

struct DeltaShape {
  unsigned layers = 0;  // A bit for each that has Gated DeltaNet in place of attention.
  size_t key_heads = 2;
  size_t value_heads = 4;
  size_t key_size = 7;
  size_t value_size = 11;
  size_t taps = 4;
  bool interleaved = false;  // Each key head's queries, keys and values are side by side.
};

// No default size is a multiple of any vector.
struct Shape {
  size_t vocabulary = 71;
  size_t hidden = 37;
  size_t intermediate = 75;
  size_t layers = 2;
  size_t heads = 4;
  size_t kv_heads = 2;
  size_t head_size = 10;
  bool biases = false;
  bool qk_norm = false;
  bool tied = false;
  std::optional<size_t> window;  // Of the first layer.
  DType stored = DType::kBf16;
  bool poisoned = false;  // Whether the embedding of kPoison is NaN.
  bool gated_attention = false;
  std::optional<size_t> turned;  // How much of a head is rotary, if not all.
  float norm_offset = 0;
  MoEShape moe;
  DeltaShape delta;
};

inline constexpr int kPoison = 0;

// A decoder like Llama's or Qwen's, on random weights.
class TinyDecoder {
 public:
  static graph::Graph build(const Shape& shape) { return TinyDecoder(shape).network(); }

 private:
  using ValueId = graph::ValueId;

  explicit TinyDecoder(const Shape& shape) : shape_(shape) {
    const size_t turned = shape.turned.value_or(shape.head_size);
    for (float frequency = 1; 2 * rotary_->frequencies.size() < turned; frequency *= 0.7F) {
      rotary_->frequencies.push_back(frequency);
    }
    rotary_->amplitude = 1.125F;
  }

  graph::Graph network() {
    const graph::Weight table = weight("table", shape_.vocabulary, shape_.hidden);
    ValueId x = builder_.embedding("embed", {shape_.poisoned ? poison(table) : table});
    for (size_t i = 0; i < shape_.layers; ++i) {
      const std::string layer = std::to_string(i) + ".";
      builder_.set_layer(i);
      ValueId y = norm(layer + "norm1", x, shape_.hidden);
      y = (shape_.delta.layers >> i & 1U) != 0
              ? recur(layer, y)
              : attend(layer, y, i == 0 ? shape_.window : std::nullopt);
      x = builder_.add(layer + "add1", x, y);
      y = norm(layer + "norm2", x, shape_.hidden);
      y = shape_.moe.experts > 0 ? mix_experts(layer, y) : feed_forward(layer, y);
      x = builder_.add(layer + "add2", x, y);
    }
    builder_.set_layer(std::nullopt);
    x = norm("norm", builder_.select_outputs("outputs", x), shape_.hidden);
    const graph::Weight head = shape_.tied ? table : weight("head", table.rows(), table.columns());
    return builder_.finish(builder_.linear("head", x, {.weight = head, .is_lm_head = true}));
  }

  ValueId attend(const std::string& layer, ValueId x, std::optional<size_t> window) {
    const size_t size = shape_.head_size;
    ValueId q = linear(layer + "q", x, (shape_.gated_attention ? 2 : 1) * shape_.heads * size);
    ValueId k = linear(layer + "k", x, shape_.kv_heads * size);
    const ValueId v = linear(layer + "v", x, shape_.kv_heads * size);
    ValueId gate = 0;
    if (shape_.gated_attention) {
      gate = builder_.slice(layer + "q_gate", q, {2 * size, size, size});
      q = builder_.slice(layer + "q_own", q, {2 * size, 0, size});
    }
    if (shape_.qk_norm) {
      q = norm(layer + "q_norm", q, size);
      k = norm(layer + "k_norm", k, size);
    }
    q = builder_.rope(layer + "q_rope", q, {rotary_, size});
    k = builder_.rope(layer + "k_rope", k, {rotary_, size});
    x = builder_.attention(layer + "attend", q, k, v, {size, window});
    if (shape_.gated_attention)
      x = builder_.glu(layer + "gated", gate, x, {ActivationFn::kSigmoid});
    return linear(layer + "o", x, shape_.hidden);
  }

  ValueId recur(const std::string& layer, ValueId x) {
    const DeltaShape& delta = shape_.delta;
    const size_t stretches = delta.interleaved ? delta.key_heads : 1;
    const size_t keys = delta.key_heads / stretches * delta.key_size;
    const size_t values = delta.value_heads / stretches * delta.value_size;
    const size_t period = 2 * keys + values;
    const size_t heads = delta.value_heads / stretches;
    ValueId qkv = linear(layer + "qkv", x, stretches * period);
    const ValueId z = linear(layer + "z", x, stretches * values);
    const ValueId ba = linear(layer + "ba", x, 2 * delta.value_heads);
    qkv = builder_.convolution(layer + "convolve", qkv,
                               weight(layer + "taps", stretches * period, delta.taps));
    const graph::DeltaInputs inputs{builder_.slice(layer + "q", qkv, {period, 0, keys}),
                                    builder_.slice(layer + "k", qkv, {period, keys, keys}),
                                    builder_.slice(layer + "v", qkv, {period, 2 * keys, values}),
                                    builder_.slice(layer + "b", ba, {2 * heads, 0, heads}),
                                    builder_.slice(layer + "a", ba, {2 * heads, heads, heads})};
    // Slow, so that a state that is lost or stale shows many tokens later.
    Matrix log_rates(1, delta.value_heads);
    for (size_t i = 0; i < delta.value_heads; ++i)
      log_rates.row(0)[i] = static_cast<float>(i % 4) - 6;
    x = builder_.gated_delta(layer + "recur", inputs, delta.key_heads,
                             checkpoint::weight_of(layer + "rates", std::move(log_rates)),
                             weight(layer + "steps", 1, delta.value_heads));
    x = builder_.glu(layer + "gated", z, norm(layer + "head_norm", x, delta.value_size));
    return linear(layer + "o", x, shape_.hidden);
  }

  ValueId mix_experts(const std::string& layer, ValueId x) {
    const MoEShape& moe = shape_.moe;
    const auto each = [&](const char* part, size_t rows, size_t columns) {
      std::vector<graph::Expert> experts;
      for (size_t i = 0; i < moe.experts; ++i) {
        const std::string name = layer + "expert" + std::to_string(i) + "." + part;
        experts.push_back({name, weight(name, rows, columns)});
      }
      return experts;
    };
    const ValueId routes = builder_.route(layer + "route", linear(layer + "router", x, moe.experts),
                                          {moe.top_k, moe.renormalize});
    std::optional<ValueId> shared;
    if (moe.shared) {
      const ValueId logit = linear(layer + "share", x, 1);
      const ValueId share = builder_.unary(layer + "score", logit, {ActivationFn::kSigmoid});
      shared = builder_.mul(layer + "shared", share, feed_forward(layer, x));
    }
    const ValueId gate =
        builder_.dispatch(layer + "gates", x, routes, each("gate", moe.width, shape_.hidden));
    const ValueId up =
        builder_.dispatch(layer + "ups", x, routes, each("up", moe.width, shape_.hidden));
    const ValueId y = builder_.combine(layer + "downs", builder_.glu(layer + "acts", gate, up),
                                       routes, each("down", shape_.hidden, moe.width));
    return shared ? builder_.add(layer + "sum", y, *shared) : y;
  }

  ValueId feed_forward(const std::string& layer, ValueId x) {
    const ValueId gate = linear(layer + "gate", x, shape_.intermediate);
    const ValueId up = linear(layer + "up", x, shape_.intermediate);
    return linear(layer + "down", builder_.glu(layer + "act", gate, up), shape_.hidden);
  }

  ValueId linear(const std::string& name, ValueId x, size_t outputs) {
    graph::Linear op{weight(name, outputs, builder_.width(x))};
    if (shape_.biases) op.bias = weight(name + ".bias", 1, outputs);
    return builder_.linear(name, x, std::move(op));
  }

  ValueId norm(const std::string& name, ValueId x, size_t size) {
    return builder_.norm(name, x, {weight(name, 1, size), 1e-4F, shape_.norm_offset});
  }

  graph::Weight weight(const std::string& name, size_t rows, size_t columns) const {
    return checkpoint::random_weight(name, shape_.stored, rows, columns);
  }

  static graph::Weight poison(const graph::Weight& table) {
    const size_t size = size_of(table.dtype());
    std::vector<std::byte> bytes;
    table.read_rows(0, table.rows(), table.dtype(), bytes);
    // All ones is a NaN in every format.
    std::fill_n(&bytes[kPoison * table.columns() * size], table.columns() * size, std::byte{0xFF});
    return {"poisoned", table.dtype(), table.rows(), table.columns(),
            [bytes, size](size_t first, std::span<std::byte> out) {
              std::copy_n(&bytes[first * size], out.size(), out.begin());
            }};
  }

  Shape shape_;
  std::shared_ptr<graph::Rotary> rotary_ = std::make_shared<graph::Rotary>();
  graph::Builder builder_;
};

}  // namespace isoline::test
