#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "checkpoint/dummy.h"
#include "graph/builder.h"

namespace isoline::test {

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
};

inline constexpr int kPoison = 0;

// A decoder like Llama's or Qwen's, on random weights.
class TinyDecoder {
 public:
  static graph::Graph build(const Shape& shape) { return TinyDecoder(shape).network(); }

 private:
  using ValueId = graph::ValueId;

  explicit TinyDecoder(const Shape& shape) : shape_(shape) {
    for (float frequency = 1; 2 * rotary_->frequencies.size() < shape.head_size;
         frequency *= 0.7F) {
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
      x = builder_.add(layer + "add1", x, attend(layer, x, i == 0 ? shape_.window : std::nullopt));
      x = builder_.add(layer + "add2", x, feed_forward(layer, x));
    }
    builder_.set_layer(std::nullopt);
    x = norm("norm", builder_.select_outputs("outputs", x), shape_.hidden);
    const graph::Weight head = shape_.tied ? table : weight("head", table.rows(), table.columns());
    return builder_.finish(builder_.linear("head", x, {head}));
  }

  ValueId attend(const std::string& layer, ValueId x, std::optional<size_t> window) {
    const size_t size = shape_.head_size;
    x = norm(layer + "norm1", x, shape_.hidden);
    ValueId q = linear(layer + "q", x, shape_.heads * size);
    ValueId k = linear(layer + "k", x, shape_.kv_heads * size);
    const ValueId v = linear(layer + "v", x, shape_.kv_heads * size);
    if (shape_.qk_norm) {
      q = norm(layer + "q_norm", q, size);
      k = norm(layer + "k_norm", k, size);
    }
    q = builder_.rope(layer + "q_rope", q, {rotary_, size});
    k = builder_.rope(layer + "k_rope", k, {rotary_, size});
    x = builder_.attention(layer + "attend", q, k, v, {size, window});
    return linear(layer + "o", x, shape_.hidden);
  }

  ValueId feed_forward(const std::string& layer, ValueId x) {
    x = norm(layer + "norm2", x, shape_.hidden);
    const ValueId gate = linear(layer + "gate", x, shape_.intermediate);
    const ValueId up = linear(layer + "up", x, shape_.intermediate);
    return linear(layer + "down", builder_.swiglu(layer + "act", gate, up), shape_.hidden);
  }

  ValueId linear(const std::string& name, ValueId x, size_t outputs) {
    graph::Linear op{weight(name, outputs, builder_.width(x))};
    if (shape_.biases) op.bias = weight(name + ".bias", 1, outputs);
    return builder_.linear(name, x, std::move(op));
  }

  ValueId norm(const std::string& name, ValueId x, size_t size) {
    return builder_.rms_norm(name, x, {weight(name, 1, size), 1e-4F});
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
