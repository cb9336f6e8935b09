#include "loading/input/pooler.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "base/portable_math.h"

namespace isoline::loading {
namespace {

double bounded_exp(double x) { return portable::exp(std::clamp(x, -690.0, 690.0)); }

// The normal distribution's integral, by the series whose terms all have one sign.
double normal_cdf(double x) {
  constexpr int kTerms = 120;
  if (std::abs(x) > 8) return x > 0 ? 1 : 0;
  double sum = 1;
  for (int term = kTerms; term > 0; --term) sum = 1 + sum * x * x / (2 * term + 1);
  return 0.5 + x * sum * portable::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
}

double activated(models::Dense::Activation activation, double x) {
  using enum models::Dense::Activation;
  if (activation == kRelu) return std::max(x, 0.0);
  if (activation == kTanh) return 1 - 2 / (bounded_exp(2 * x) + 1);
  return activation == kGelu ? x * normal_cdf(x) : x;
}

// The head's rows for the tokens that stand for the labels.
models::Dense head_for_labels(const models::Dense& head, const models::Pooling& pooling,
                              const text::Tokenizer& tokenizer) {
  Matrix rows(pooling.labels.size(), head.weight.columns());
  const bool is_difference = pooling.labels.size() < pooling.label_tokens.size();
  for (size_t i = 0; i < pooling.label_tokens.size(); ++i) {
    const std::optional<TokenId> id = tokenizer.find(pooling.label_tokens[i]);
    if (!id || std::cmp_greater_equal(*id, head.weight.rows()))
      fail("classifier_from_token names '{}', which is no token", pooling.label_tokens[i]);
    const Matrix own = head.weight.read_rows(*id, 1);
    const std::span<float> row = rows.row(is_difference ? 0 : i);
    for (size_t j = 0; j < row.size(); ++j)
      row[j] = own.row(0)[j] - (i > 0 && is_difference ? row[j] : 0);
  }
  return {checkpoint::weight_of(head.weight.name(), std::move(rows))};
}

}  // namespace

Pooler::Pooler(const ModelSource& source, const InputProcessor& input_processor)
    : scoring_(source.pooling->scoring),
      width_(source.model.graph.values[source.model.graph.logits].width) {
  const models::Pooling& pooling = *source.pooling;
  if (source.model.learned_positions) add_positions(*source.model.learned_positions);
  for (const models::Dense& dense : source.model.classifier) {
    add_layer(pooling.label_tokens.empty()
                  ? dense
                  : head_for_labels(dense, pooling, input_processor.tokenizer()));
  }
  for (const models::Dense& dense : pooling.dense) add_layer(dense);
}

void Pooler::add_positions(const models::LearnedPositions& learned) {
  padding_ = learned.padding;
  const size_t types = learned.types ? std::min<size_t>(learned.types->rows(), 2) : 1;
  for (size_t type = 0; type < types; ++type) {
    Matrix& table =
        positions_.emplace_back(learned.positions.read_rows(0, learned.positions.rows()));
    if (!learned.types) continue;
    const Matrix added = learned.types->read_rows(type, 1);
    for (size_t position = 0; position < learned.positions.rows(); ++position)
      std::ranges::transform(table.row(position), added.row(0), table.row(position).begin(),
                             std::plus());
  }
}

void Pooler::add_layer(const models::Dense& dense) {
  const checkpoint::Weight& weight = dense.weight;
  if (weight.columns() != width_)
    fail("{} takes {} inputs, and is given {}", weight.name(), weight.columns(), width_);
  const Matrix rows = weight.read_rows(0, weight.rows());
  Layer layer{Matrix(width_, weight.rows()),
              dense.bias ? dense.bias->read_all() : std::vector<float>(weight.rows()),
              dense.activation};
  for (size_t output = 0; output < weight.rows(); ++output) {
    for (size_t input = 0; input < width_; ++input) {
      const float value = rows.row(output)[input];
      if (!std::isfinite(value)) fail("{} has values that are not finite", weight.name());
      layer.columns.row(input)[output] = value;
    }
  }
  if (dense.norm) {
    layer.norm_gains = dense.norm->gains();
    layer.norm_biases = dense.norm->biases();
    layer.epsilon = dense.norm->epsilon;
  }
  layers_.push_back(std::move(layer));
  width_ = weight.rows();
}

void Pooler::Layer::normalize(std::span<double> values) const {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double x : values) squares += (x - mean) * (x - mean);
  const double deviation = std::sqrt(squares / count + epsilon);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = (values[i] - mean) / deviation * norm_gains[i] + norm_biases[i];
}

std::vector<const float*> Pooler::features_of(std::span<const TokenId> tokens,
                                              size_t second) const {
  std::vector<const float*> features;
  if (positions_.empty()) return features;
  size_t position = padding_ ? *padding_ + 1 : 0;
  for (const TokenId token : tokens) {
    const Matrix& table = features.size() < second ? positions_.front() : positions_.back();
    features.push_back(table.row(token == padding_ ? *padding_ : position++).data());
  }
  return features;
}

std::vector<float> Pooler::project(std::vector<double> pooled) const {
  for (const Layer& layer : layers_) {
    std::vector<double> sums(layer.bias.begin(), layer.bias.end());
    for (size_t input = 0; input < pooled.size(); ++input) {
      const std::span<const float> column = layer.columns.row(input);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += pooled[input] * column[i];
    }
    for (double& x : sums) x = activated(layer.activation, x);
    if (!layer.norm_gains.empty()) layer.normalize(sums);
    pooled = std::move(sums);
  }
  std::vector<float> result(pooled.size());
  std::ranges::transform(pooled, result.begin(), [](double x) { return static_cast<float>(x); });
  return result;
}

std::vector<float> Pooler::activate(std::vector<float> logits) const {
  using enum models::Pooling::Scoring;
  if (scoring_ == kIdentity) return logits;
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += bounded_exp(logit - largest);
  for (float& logit : logits) {
    logit = static_cast<float>(scoring_ == kSigmoid ? 1 / (1 + bounded_exp(-logit))
                                                    : bounded_exp(logit - largest) / total);
  }
  return logits;
}

}  // namespace isoline::loading
