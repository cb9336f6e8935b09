#include "backends/reference/recurrence.h"

#include <algorithm>
#include <cmath>

namespace isoline::backends::reference {
namespace {

std::vector<float> scaled_to(float length, std::span<const float> x) {
  double squares = graph::GatedDelta::kEpsilon;
  for (const double element : x) squares += element * element;
  const auto scale = static_cast<float>(length / std::sqrt(squares));
  std::vector<float> result(x.begin(), x.end());
  for (float& element : result) element *= scale;
  return result;
}

// transpose(state) * x
std::vector<float> look_up(std::span<const float> state, std::span<const float> x) {
  std::vector<float> result(state.size() / x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    for (size_t j = 0; j < result.size(); ++j) result[j] += x[i] * state[i * result.size() + j];
  }
  return result;
}

}  // namespace

void convolve(const Matrix& taps, std::span<const float> x, std::span<float> state,
              std::span<float> out) {
  std::vector<float> window(state.begin(), state.end());
  window.insert(window.end(), x.begin(), x.end());
  for (size_t channel = 0; channel < x.size(); ++channel) {
    float sum = 0;
    for (size_t tap = 0; tap < taps.columns(); ++tap) {
      sum += taps.row(channel)[tap] * window[tap * x.size() + channel];
    }
    out[channel] = sum / (1 + std::exp(-sum));
  }
  std::ranges::copy(std::span(window).last(state.size()), state.begin());
}

std::vector<DeltaToken> split_heads(const graph::GatedDelta& op,
                                    std::span<const Matrix* const> inputs, size_t row) {
  const std::vector<float> log_rates = op.log_rates.read_all();
  const std::vector<float> step_biases = op.step_biases.read_all();
  std::vector<DeltaToken> heads;
  for (size_t head = 0; head < op.value_heads(); ++head) {
    const size_t key_column = op.key_head_of(head) * op.key_size;
    const float step = inputs[4]->row(row)[head] + step_biases[head];
    const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
    heads.push_back({.query = inputs[0]->row(row).subspan(key_column, op.key_size),
                     .key = inputs[1]->row(row).subspan(key_column, op.key_size),
                     .value = inputs[2]->row(row).subspan(head * op.value_size, op.value_size),
                     .decay = std::exp(-std::exp(log_rates[head]) * softplus),
                     .strength = 1 / (1 + std::exp(-inputs[3]->row(row)[head]))});
  }
  return heads;
}

void recur(const DeltaToken& token, std::span<float> state, std::span<float> out) {
  const std::vector<float> key = scaled_to(1, token.key);
  for (float& element : state) element *= token.decay;
  std::vector<float> change = look_up(state, key);
  for (size_t j = 0; j < change.size(); ++j) {
    change[j] = token.strength * (token.value[j] - change[j]);
  }
  for (size_t i = 0; i < key.size(); ++i) {
    for (size_t j = 0; j < change.size(); ++j) state[i * change.size() + j] += key[i] * change[j];
  }
  const float query_length = 1 / std::sqrt(static_cast<float>(key.size()));
  std::ranges::copy(look_up(state, scaled_to(query_length, token.query)), out.begin());
}

}  // namespace isoline::backends::reference
