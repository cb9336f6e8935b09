#include "verify/error_bounds.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "backends/reference/recurrence.h"

namespace isoline::verify {
namespace {

constexpr float kSteepestSilu = 1.1F;

float roundoff_of(DType dtype) {
  if (dtype == DType::kF32) return kRoundoff;
  return dtype == DType::kF16 ? 0x1p-11F : 0x1p-8F;
}

// A matrix shaped like `y`, whose element i, in row-major order, is error(i, |y[i]|).
template <typename Error>
Matrix error_like(const Matrix& y, const Error& error) {
  Matrix result(y.rows(), y.columns());
  for (size_t i = 0; i < y.values().size(); ++i) {
    result.values()[i] = error(i, std::abs(y.values()[i]));
  }
  return result;
}

Matrix norm_error(const graph::Norm& op, const Matrix& x, const Matrix& y) {
  // The squares all have one sign, so their roundoff can add up rather than wander.
  const float relative = kRoundoff * (16 + static_cast<float>(op.weight.columns()) / 16);
  if (op.kind == graph::Norm::Kind::kRms)
    return error_like(y, [&](size_t /*i*/, float size) { return relative * size; });

  // An error in the mean moves every element, and is magnified as they are.
  const std::vector<float> gains = op.gains();
  const std::vector<float> bias = op.biases();
  const auto count = static_cast<double>(gains.size());
  float shift = 0;
  return error_like(y, [&](size_t i, float size) {
    const size_t channel = i % gains.size();
    if (channel == 0) {
      const std::span<const float> run = x.values().subspan(i, gains.size());
      const double mean = std::accumulate(run.begin(), run.end(), 0.0) / count;
      const double square = std::pow(length_of(run), 2) / count;
      shift = static_cast<float>(
          std::sqrt(square / (std::max(square - mean * mean, 0.0) + op.epsilon)));
    }
    return relative * (size + std::abs(bias[channel]) + shift * std::abs(gains[channel]));
  });
}

bool is_gelu(ActivationFn fn) {
  return fn == ActivationFn::kGelu || fn == ActivationFn::kGeluByTanh ||
         fn == ActivationFn::kQuickGelu;
}

float steepest_slope(ActivationFn fn) { return is_gelu(fn) ? 1.13F : kSteepestSilu; }

// GELU's tail is accurate only relative to its input, and tanh only relative to 1.
Matrix unary_error(graph::Unary op, const Bounded& x, const Matrix& y) {
  return error_like(is_gelu(op.fn) ? x.value : y, [&](size_t i, float size) {
    return steepest_slope(op.fn) * x.error.values()[i] +
           16 * kRoundoff * (op.fn == ActivationFn::kTanh ? 1 : size);
  });
}

Matrix rope_error(const graph::Rope& op, const Bounded& x) {
  const size_t half = op.rotary->frequencies.size();
  const auto from = [&](size_t i) {
    return x.error.values()[i] + 8 * kRoundoff * std::abs(x.value.values()[i]);
  };
  return error_like(x.value, [&](size_t i, float /*size*/) {
    if (i % op.head_size >= 2 * half) return x.error.values()[i];
    const size_t distance = op.rotary->distance();
    const bool is_first = i % op.head_size / distance % 2 == 0;
    return op.rotary->amplitude * (from(i) + from(is_first ? i + distance : i - distance));
  });
}

// The experts' numbers are exact.
Matrix route_error(const graph::TopKRouter& op, const Matrix& logits, const Matrix& y) {
  const float relative = 32 * kRoundoff + 2 * steady_roundoff(logits.columns());
  return error_like(
      y, [&](size_t i, float size) { return i % y.columns() < op.top_k ? 0 : relative * size; });
}

Matrix glu_error(graph::Glu op, const Bounded& gate, const Bounded& up, const Matrix& y) {
  return error_like(y, [&](size_t i, float size) {
    const float gate_size = std::abs(gate.value.values()[i]);
    const float up_size = std::abs(up.value.values()[i]) + std::abs(op.up_offset);
    const float up_error = up.error.values()[i];
    return steepest_slope(op.fn) * gate.error.values()[i] * (up_size + up_error) +
           (op.fn == ActivationFn::kSigmoid ? 1 : gate_size) * up_error +
           16 * kRoundoff * (is_gelu(op.fn) ? gate_size * up_size : size);
  });
}

// A compiler may compute an input again, and round that copy otherwise than the traced one.
Matrix add_error(const Bounded& a, const Bounded& b, const Matrix& y, bool keeps_bits) {
  Matrix errors = error_like(y, [&](size_t i, float size) {
    return a.error.values()[i] + b.error.values()[i] + 2 * kRoundoff * size;
  });
  if (keeps_bits) return errors;
  for (const Bounded* input : {&a, &b}) {
    const Bounded copy = Bounded::recomputed(input->value);
    std::ranges::transform(errors.values(), copy.error.values(), errors.values().begin(),
                           std::plus());
  }
  return errors;
}

void track_largest(const Matrix& x, std::vector<float>& largest) {
  largest.resize(x.columns());
  for (size_t i = 0; i < x.values().size(); ++i) {
    largest[i % x.columns()] = std::max(largest[i % x.columns()], std::abs(x.values()[i]));
  }
}

}  // namespace

BoundedEvaluator::BoundedEvaluator(const graph::Graph& graph, const backends::Rounding& rounding,
                                   ThreadPool& pool)
    : evaluator_(graph, pool),
      rounding_(rounding),
      pool_(pool),
      state_sizes_(graph.states.size()),
      state_errors_(graph.states.size()) {
  for (const graph::KvCache& cache : graph.caches) {
    extremes_.push_back({.shape = cache});
    int8_caches_.emplace_back(cache);
  }
}

Bounded BoundedEvaluator::evaluate(const graph::Op& op, std::span<const Bounded* const> inputs,
                                   const backends::Step& step) {
  if (const auto* attention = std::get_if<graph::Attention>(&op)) {
    return attend(*attention, *inputs[0], *inputs[1], *inputs[2], step);
  }
  std::vector<const Matrix*> values;
  for (const Bounded* input : inputs) values.push_back(&input->value);
  Bounded y = Bounded::exact(evaluator_.evaluate(op, values, step));

  if (const auto* linear = std::get_if<graph::Linear>(&op)) {
    y.error = linear_error(*linear, inputs[0]->value, y.value);
  } else if (const auto* heads = std::get_if<graph::HeadLinear>(&op)) {
    y.error = head_linear_error(*heads, inputs[0]->value, y.value);
  } else if (const auto* embedding = std::get_if<graph::Embedding>(&op)) {
    const std::optional<checkpoint::Quantization>& format = embedding->table.quantization();
    if (!format && rounding_.weights) y.round_to(*rounding_.weights);
    // A backend may combine the parts of a scale in another order.
    if (format && format->has_factors) {
      y.error = error_like(y.value, [](size_t /*i*/, float size) { return 8 * kRoundoff * size; });
    }
  } else if (const auto* norm = std::get_if<graph::Norm>(&op)) {
    y.error = norm_error(*norm, inputs[0]->value, y.value);
  } else if (const auto* unary = std::get_if<graph::Unary>(&op)) {
    y.error = unary_error(*unary, *inputs[0], y.value);
  } else if (const auto* rope = std::get_if<graph::Rope>(&op)) {
    y.error = rope_error(*rope, *inputs[0]);
  } else if (const auto* convolution = std::get_if<graph::Convolution>(&op)) {
    y.error = convolution_error(*convolution, inputs[0]->value, y.value);
  } else if (const auto* delta = std::get_if<graph::GatedDelta>(&op)) {
    y.error = recurrence_error(*delta, values);
  } else if (const auto* route = std::get_if<graph::TopKRouter>(&op)) {
    y.error = route_error(*route, inputs[0]->value, y.value);
  } else if (std::holds_alternative<graph::Scale>(op) && !rounding_.keeps_bits) {
    y = Bounded::recomputed(std::move(y.value));  // As its input may have been.
  } else if (graph::is_one_of<graph::Mul, graph::Scale>(op)) {
    y.error = error_like(y.value, [](size_t /*i*/, float size) { return 2 * kRoundoff * size; });
  } else if (const auto* glu = std::get_if<graph::Glu>(&op)) {
    y.error = glu_error(*glu, *inputs[0], *inputs[1], y.value);
  } else if (std::holds_alternative<graph::Add>(op)) {
    y.error = add_error(*inputs[0], *inputs[1], y.value, rounding_.keeps_bits);
  }
  return y;
}

Matrix BoundedEvaluator::carried_through(const graph::Weight& weight, const Matrix& error) {
  Matrix sizes = weight.read_rows(0, weight.rows());
  for (float& element : sizes.values()) element = std::abs(element);
  return evaluator_.evaluate(graph::Linear{checkpoint::weight_of("", std::move(sizes))},
                             std::array{&error}, {});
}

Bounded BoundedEvaluator::shrink_tokens(const graph::Weight& down, const backends::Step& step) {
  Bounded reduced = Bounded::exact(evaluator_.evaluate(graph::Embedding{down}, {}, step));
  reduced.round_to(rounding_.lora_weights().value_or(DType::kF32));
  return reduced;
}

Bounded BoundedEvaluator::add_low_rank(Bounded y, Bounded reduced, const graph::LowRank& low_rank,
                                       const std::optional<graph::Weight>& bias) {
  for (float& element : reduced.value.values()) element *= low_rank.scale;
  reduced.error = error_like(reduced.value, [&](size_t i, float size) {
    return reduced.error.values()[i] * std::abs(low_rank.scale) + 2 * kRoundoff * size;
  });
  reduced.round_to(rounding_.lora_operands());

  const Matrix carried = carried_through(low_rank.up, reduced.error);
  const Bounded added =
      evaluate(graph::Linear{low_rank.up}, std::array{&std::as_const(reduced)}, {});

  const size_t width = y.value.columns();
  const std::vector<float> biases = bias ? bias->read_all() : std::vector<float>(width);
  // Each of the adapter's terms is rounded into a sum that already holds the op's own matmul.
  const float chained = kRoundoff * static_cast<float>(low_rank.up.columns() + 2);
  for (size_t i = 0; i < y.value.values().size(); ++i) {
    const float gain = low_rank.gains.empty() ? 1 : low_rank.gains[i % width];
    float& value = y.value.values()[i];
    float& error = y.error.values()[i];
    error += carried.values()[i] + added.error.values()[i] + chained * std::abs(value);
    value = (value + added.value.values()[i]) * gain;
    error =
        error * std::abs(gain) + 4 * kRoundoff * (std::abs(value) + std::abs(biases[i % width]));
    value += biases[i % width];
  }
  return y;
}

// By Cauchy-Schwarz, the terms' sizes add up to no more than the product of the two lengths.
Matrix BoundedEvaluator::linear_error(const graph::Linear& op, const Matrix& x,
                                      const Matrix& y) const {
  std::vector<float> weight_lengths(y.columns());
  pool_.for_each(y.columns(), [&](size_t channel, size_t /*thread*/) {
    weight_lengths[channel] = length_of(op.weight.read_rows(channel, 1).values());
  });
  std::vector<float> input_errors(x.rows());
  for (size_t row = 0; row < x.rows(); ++row) {
    input_errors[row] = sum_roundoff(x.columns()) * length_of(x.row(row));
  }
  const std::vector<float> bias = op.bias ? op.bias->read_all() : std::vector<float>(y.columns());
  return error_like(y, [&](size_t i, float size) {
    const size_t channel = i % y.columns();
    return input_errors[i / y.columns()] * weight_lengths[channel] +
           steady_roundoff(x.columns()) * std::abs(y.values()[i] - bias[channel]) +
           2 * kRoundoff * size;
  });
}

Matrix BoundedEvaluator::head_linear_error(const graph::HeadLinear& op, const Matrix& x,
                                           const Matrix& y) const {
  Matrix errors(y.rows(), y.columns());
  const size_t depth = op.multiplied.count;
  pool_.for_each(op.matrices.size(), [&](size_t head, size_t /*thread*/) {
    const Matrix weight = op.matrices[head].read_rows(0, op.matrices[head].rows());
    for (size_t row = 0; row < y.rows(); ++row) {
      const float input =
          length_of(x.row(row).subspan(head * op.head_size + op.multiplied.first, depth));
      for (size_t channel = 0; channel < weight.rows(); ++channel) {
        const size_t column = head * op.output_size() + op.copied.count + channel;
        errors.row(row)[column] = sum_roundoff(depth) * input * length_of(weight.row(channel)) +
                                  steady_roundoff(depth + 4) * std::abs(y.row(row)[column]);
      }
    }
  });
  return errors;
}

Matrix BoundedEvaluator::convolution_error(const graph::Convolution& op, const Matrix& x,
                                           const Matrix& y) {
  std::vector<float>& largest = state_sizes_[op.state];
  track_largest(x, largest);
  const Matrix taps = op.taps.read_rows(0, op.taps.rows());
  const float relative = kSteepestSilu * 2 * kRoundoff * static_cast<float>(taps.columns());
  return error_like(y, [&](size_t i, float size) {
    float gain = 0;
    for (const float tap : taps.row(i % y.columns())) gain += std::abs(tap);
    return relative * gain * largest[i % y.columns()] + 16 * kRoundoff * size;
  });
}

// A token turns each column of the state by a matrix that lengthens nothing, so earlier errors only
// decay, and a column can grow by no more than the value that is written to it.
Matrix BoundedEvaluator::recurrence_error(const graph::GatedDelta& op,
                                          std::span<const Matrix* const> inputs) {
  Matrix result(inputs[2]->rows(), inputs[2]->columns());
  std::vector<float>& sizes = state_sizes_[op.state];
  std::vector<float>& errors = state_errors_[op.state];
  sizes.resize(result.columns());
  errors.resize(result.columns());
  const float relative = 3 * sum_roundoff(op.key_size);
  const float query_length = 1 / std::sqrt(static_cast<float>(op.key_size));
  for (size_t row = 0; row < result.rows(); ++row) {
    size_t i = 0;
    for (const auto& head : backends::reference::split_heads(op, inputs, row)) {
      for (const float value : head.value) {
        const float before = sizes[i];
        sizes[i] = head.decay * before + head.strength * std::abs(value);
        errors[i] = head.decay * errors[i] + 16 * kRoundoff * before + relative * sizes[i];
        result.row(row)[i] = query_length * (errors[i] + relative * sizes[i]);
        ++i;
      }
    }
  }
  return result;
}

Bounded BoundedEvaluator::attend(graph::Attention op, Bounded queries, Bounded keys, Bounded values,
                                 const backends::Step& step) {
  for (float& element : queries.value.values()) element *= op.scale;
  queries.error = error_like(queries.value, [&](size_t i, float query) {
    return queries.error.values()[i] * op.scale + kRoundoff * query;
  });
  op.scale = 1;
  if (rounding_.cache == DType::kInt8)
    return int8_caches_[op.cache].attend(op, queries, keys, values, step, pool_);
  queries.round_to(rounding_.operands);
  Extremes& most = extremes_[op.cache];
  if (!op.causal) most = {.shape = most.shape};  // Those were another layer's.
  const size_t size = most.shape.head_size;
  keys.round_to(rounding_.cache, most.shape.scales.keys, size);
  values.round_to(rounding_.cache, most.shape.scales.values, size);
  const std::array<const Matrix*, 3> inputs{&queries.value, &keys.value, &values.value};
  Bounded y = Bounded::exact(evaluator_.evaluate(op, inputs, step));

  track_largest(keys.value, most.key);
  track_largest(keys.error, most.key_error);
  track_largest(values.value, most.value);
  track_largest(values.error, most.value_error);
  backends::for_each_token(step, [&](size_t row, const backends::Chunk& chunk, size_t position) {
    const size_t seen = op.end_of_visible(position, chunk.end(), step.rest_of_image(row));
    for (size_t head = 0; head < op.heads; ++head) {
      const size_t own = head * size;
      const size_t shared = head / (op.heads / most.shape.heads) * size;
      float score_error = 0;
      for (size_t i = 0; i < size; ++i) {
        const float query = std::abs(queries.value.row(row)[own + i]);
        const float query_error = queries.error.row(row)[own + i];
        score_error += (query_error + sum_roundoff(size) * query) * most.key[shared + i] +
                       (query + query_error) * most.key_error[shared + i];
      }
      // The result is an average of values, so it moves by no more than its weights do.
      const float weight_error = std::min(2.0F, std::expm1(2 * score_error)) +
                                 2 * roundoff_of(rounding_.operands) +
                                 2 * (sum_roundoff(seen) + steady_roundoff(seen));
      for (size_t i = 0; i < size; ++i) {
        y.error.row(row)[own + i] =
            weight_error * most.value[shared + i] + most.value_error[shared + i];
      }
    }
  });
  return y;
}

}  // namespace isoline::verify
