#include "verify/int8_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/interface/int8_cache.h"

namespace isoline::verify {
namespace {

using backends::kLargestInputCode;
using backends::kNegligibleInput;
using backends::kRunLength;
using Rounded = BoundedInt8Attention::Rounded;

// An element keeps an error of a whole step only if a correct backend could round it the other way.
void round_to_bytes(Rounded& x, bool limits_pair_sums) {
  float largest = 0;
  float slack = 0;
  for (size_t i = 0; i < x.values.size(); ++i) {
    const size_t partner = i ^ 1U;
    largest = std::max(largest, std::abs(x.values[i]));
    if (limits_pair_sums) largest = std::max(largest, std::abs(x.values[i] + x.values[partner]));
    slack = std::max(slack, x.errors[i] + (limits_pair_sums ? x.errors[partner] : 0));
  }
  slack += 8 * kRoundoff * largest;
  x.step = largest / kLargestInputCode;
  x.step_error = slack / kLargestInputCode;
  const bool may_vanish = largest - slack < kNegligibleInput;
  for (size_t i = 0; i < x.values.size(); ++i) {
    const float size = std::abs(x.values[i]);
    if (may_vanish) {
      x.errors[i] = largest + slack;
      continue;
    }
    const float code = std::rint(size / x.step);
    const float most = std::rint((size + x.errors[i]) / (x.step - x.step_error));
    const float least = std::rint((size - x.errors[i]) / (x.step + x.step_error));
    x.values[i] = std::copysign(code * x.step, x.values[i]);
    x.errors[i] =
        std::max(most - code, code - least) * (x.step + x.step_error) + code * x.step_error;
  }
}

// Each result of a rotation is an eighth of a sum of its whole run, with any signs.
void turn(Rounded& x, void (*rotation)(std::span<float>)) {
  for (size_t first = 0; first < x.values.size(); first += kRunLength) {
    float error = 0;
    for (size_t i = first; i < first + kRunLength; ++i)
      error += x.errors[i] + 12 * kRoundoff * std::abs(x.values[i]);
    std::fill_n(&x.errors[first], kRunLength, error / 8);
  }
  rotation(x.values);
}

Rounded rounded_head(const Bounded& x, size_t row, Range columns, bool limits_pair_sums) {
  const auto padded = [&](const Matrix& all) {
    std::vector<float> head(round_up(columns.count, kRunLength));
    std::ranges::copy(all.row(row).subspan(columns.first, columns.count), head.begin());
    return head;
  };
  Rounded head{padded(x.value), padded(x.error)};
  turn(head, checkpoint::rotate);
  round_to_bytes(head, limits_pair_sums);
  return head;
}

// The softmax's weights by position, which are zero up to `seen` and to the end of its last run.
// Their errors leave out that of the sum that they are divided by, which it returns, relative.
float softmax_of(const Rounded& query, std::span<const Rounded> keys, Range seen,
                 std::optional<float> sink, Rounded& weights) {
  weights.values.assign(round_up(seen.end(), kRunLength), 0);
  weights.errors = weights.values;
  float max = sink.value_or(-INFINITY);
  for (size_t at = seen.first; at < seen.end(); ++at) {
    const Rounded& key = keys[at];
    double score = 0;
    for (size_t i = 0; i < key.values.size(); ++i) {
      score += static_cast<double>(query.values[i]) * key.values[i];
      weights.errors[at] += query.errors[i] * (std::abs(key.values[i]) + key.errors[i]) +
                            std::abs(query.values[i]) * key.errors[i];
    }
    weights.values[at] = static_cast<float>(score);
    max = std::max(max, weights.values[at]);
  }
  double sum = sink ? std::exp(*sink - max) : 0;
  double sum_error = 0;
  for (size_t at = seen.first; at < seen.end(); ++at) {
    const float power = weights.values[at] - max;
    const float slack = weights.errors[at] + kRoundoff * (16 - 4 * power + 4 * std::abs(max));
    weights.values[at] = std::exp(power);
    weights.errors[at] = std::exp(std::min(power + slack, 1.0F)) - weights.values[at];
    sum += weights.values[at];
    sum_error += weights.errors[at];
  }
  for (std::vector<float>* each : {&weights.values, &weights.errors}) {
    for (float& weight : *each) weight /= static_cast<float>(sum);
  }
  return static_cast<float>(sum_error / sum) + sum_roundoff(seen.count) +
         steady_roundoff(seen.count);
}

}  // namespace

BoundedInt8Attention::BoundedInt8Attention(const graph::KvCache& cache)
    : head_size_(cache.head_size), heads_(cache.heads) {}

Bounded BoundedInt8Attention::attend(const graph::Attention& op, const Bounded& queries,
                                     const Bounded& keys, const Bounded& values,
                                     const backends::Step& step, ThreadPool& pool) {
  const auto columns_of = [&](size_t head) { return Range{head, 1}.times(head_size_); };
  backends::for_each_token(
      step, [&](size_t row, const backends::Chunk& /*chunk*/, size_t position) {
        for (size_t i = 0; i < heads_.size(); ++i) {
          heads_[i].keys.resize(position);
          heads_[i].values.resize(position);
          heads_[i].keys.push_back(rounded_head(keys, row, columns_of(i), false));
          turn(heads_[i].values.emplace_back(rounded_head(values, row, columns_of(i), false)),
               checkpoint::unrotate);
        }
      });

  const std::vector<float> sinks = op.sinks ? op.sinks->read_all() : std::vector<float>();
  Bounded y = Bounded::exact(Matrix(queries.value.rows(), queries.value.columns()));
  backends::for_each_token(step, [&](size_t row, const backends::Chunk& chunk, size_t position) {
    const size_t first = op.first_visible(position);
    const size_t end = op.end_of_visible(position, chunk.end(), step.rest_of_image(row));
    pool.for_each(op.heads, [&](size_t head, size_t /*thread*/) {
      attend_row(heads_[head / (op.heads / heads_.size())], {first, end - first},
                 rounded_head(queries, row, columns_of(head), true),
                 op.sinks ? std::optional(sinks[head]) : std::nullopt,
                 y.value.row(row).subspan(head * head_size_, head_size_),
                 y.error.row(row).subspan(head * head_size_, head_size_));
    });
  });
  return y;
}

void BoundedInt8Attention::attend_row(const Head& head, Range seen, const Rounded& query,
                                      std::optional<float> sink, std::span<float> out,
                                      std::span<float> errors) {
  Rounded softmax;
  const float sum_error = softmax_of(query, head.keys, seen, sink, softmax);
  float largest = 0;  // Of the values.
  for (size_t first = seen.first / kRunLength * kRunLength; first < seen.end();
       first += kRunLength) {
    Rounded weights{std::vector<float>(kRunLength), std::vector<float>(kRunLength)};
    const size_t begin = std::max(first, seen.first);
    const size_t end = std::min(first + kRunLength, seen.end());
    for (size_t at = begin; at < end; ++at) {
      const Rounded& value = head.values[at];
      weights.values[at - first] = softmax.values[at] * value.step;
      weights.errors[at - first] = softmax.errors[at] * (value.step + value.step_error) +
                                   softmax.values[at] * value.step_error;
    }
    round_to_bytes(weights, true);
    for (size_t at = begin; at < end; ++at) {
      const Rounded& value = head.values[at];
      if (value.step == 0) continue;
      const float weight = weights.values[at - first] / value.step;
      const float weight_error = weights.errors[at - first] / value.step;
      for (size_t i = 0; i < out.size(); ++i) {
        const float size = std::abs(value.values[i]) + value.errors[i];
        out[i] += weight * value.values[i];
        errors[i] += weight_error * size + weight * (value.errors[i] + 2 * sum_error * size);
        largest = std::max(largest, size);
      }
    }
  }
  // Scores that are far from certain could give any average of the values.
  if (sum_error > 0.25F) std::ranges::fill(errors, 3 * largest);
}

}  // namespace isoline::verify
