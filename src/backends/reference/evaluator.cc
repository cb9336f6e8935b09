#include "backends/reference/evaluator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "backends/reference/recurrence.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/overloaded.h"

namespace isoline::backends::reference {
namespace {

// Several running sums lose less to rounding than one, and the compiler can vectorize them.
float dot(std::span<const float> a, std::span<const float> b) {
  constexpr size_t kSums = 16;
  std::array<float, kSums> sums{};
  size_t i = 0;
  for (; i + kSums <= a.size(); i += kSums) {
#pragma GCC unroll 16
    for (size_t j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  float rest = 0;
  for (; i < a.size(); ++i) rest += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), rest);
}

Matrix normalize(const graph::Norm& op, Matrix x) {
  const std::vector<float> weight = op.gains();
  const std::vector<float> bias = op.biases();
  const bool centres = op.kind == graph::Norm::Kind::kLayer;
  for (size_t start = 0; start < x.values().size(); start += weight.size()) {
    const std::span<float> run = x.values().subspan(start, weight.size());
    const double total = centres ? std::accumulate(run.begin(), run.end(), 0.0) : 0;
    for (float& element : run)
      element -= static_cast<float>(total / static_cast<double>(run.size()));
    const float scale = 1 / std::sqrt(dot(run, run) / static_cast<float>(run.size()) + op.epsilon);
    for (size_t i = 0; i < run.size(); ++i) run[i] = run[i] * scale * weight[i] + bias[i];
  }
  return x;
}

Matrix rope(const graph::Rope& op, Matrix x, const Step& step) {
  const size_t half = op.rotary->frequencies.size();
  for_each_token(step, [&](size_t row, const Chunk& /*chunk*/, size_t position) {
    for (size_t j = 0; j < half; ++j) {
      const size_t coordinate = step.coordinate(row, op.rotary->axis_of(j), position);
      const float angle = static_cast<float>(coordinate) * op.rotary->frequencies[j];
      const float cos = std::cos(angle) * op.rotary->amplitude;
      const float sin = std::sin(angle) * op.rotary->amplitude;
      for (size_t head = 0; head < x.columns(); head += op.head_size) {
        float& a = x.row(row)[head + op.rotary->first_of(j)];
        float& b = (&a)[op.rotary->distance()];
        std::tie(a, b) = std::pair(a * cos - b * sin, b * cos + a * sin);
      }
    }
  });
  return x;
}

template <typename Function>
Matrix combine(Matrix a, const Matrix& b, const Function& function) {
  std::ranges::transform(a.values(), b.values(), a.values().begin(), function);
  return a;
}

Matrix join(size_t count, const Matrix& x, const Step& step) {
  Matrix y(0, count * x.columns());
  for (const size_t row : step.outputs)
    y.append(x.values().subspan(row * x.columns(), y.columns()));
  return y;
}

Matrix concat(std::span<const Matrix* const> parts) {
  size_t width = 0;
  for (const Matrix* part : parts) width += part->columns();
  Matrix y(parts[0]->rows(), width);
  auto out = y.values().begin();
  for (size_t row = 0; row < y.rows(); ++row) {
    for (const Matrix* part : parts) out = std::ranges::copy(part->row(row), out).out;
  }
  return y;
}

Matrix inject(const graph::Inject& op, Matrix x, const Step& step) {
  for (size_t row = 0; row < x.rows(); ++row) {
    const float* features = step.features_of(row);
    for (size_t i = 0; features != nullptr && i < x.columns(); ++i) {
      x.row(row)[i] = features[op.first + i] + (op.replaces ? 0 : x.row(row)[i]);
    }
  }
  return x;
}

Matrix embed_positions(const graph::PositionEmbedding& op, const Step& step) {
  Matrix y(0, op.table.columns());
  for_each_token(step, [&](size_t row, const Chunk& /*chunk*/, size_t position) {
    y.append(op.table.read_rows(op.row_at(step.coordinate(row, 0, position)), 1).row(0));
  });
  return y;
}

Matrix input(const graph::Input& op, const Step& step) {
  return inject({op.first, true}, Matrix(step.tokens.size(), op.width), step);
}

double activate(ActivationFn fn, double x) {
  const double slope = std::sqrt(2 / std::numbers::pi);
  switch (fn) {
    case ActivationFn::kIdentity: return x;
    case ActivationFn::kSilu: return x / (1 + std::exp(-x));
    case ActivationFn::kSigmoid: return 1 / (1 + std::exp(-x));
    case ActivationFn::kGelu: return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case ActivationFn::kGeluByTanh:
      return x * (1 + std::tanh(slope * (x + 0.044715 * x * x * x))) / 2;
    case ActivationFn::kQuickGelu: return x / (1 + std::exp(-kQuickGeluSlope * x));
    case ActivationFn::kTanh: return std::tanh(x);
    case ActivationFn::kSignedRoot:
      return x == 0 ? x
                    : std::copysign(std::sqrt(std::max<double>(std::abs(x), kLeastRadicand)), x);
  }
  return NAN;
}

Matrix unary(graph::Unary op, Matrix x) {
  for (float& element : x.values()) element = static_cast<float>(activate(op.fn, element));
  return x;
}

Matrix glu(graph::Glu op, const Matrix& gates, const Matrix& ups) {
  return combine(gates, ups, [op](float gate, float up) {
    return static_cast<float>(activate(op.fn, std::min(gate, op.clamp)) *
                              (std::clamp(up, -op.clamp, op.clamp) + op.up_offset));
  });
}

Matrix clamped(const graph::Clamp& op, Matrix x) {
  const float low = op.low.read_all()[0];
  const float high = op.high.read_all()[0];
  for (float& element : x.values()) element = std::min(std::max(element, low), high);
  return x;
}

Matrix scaled(Matrix x, float factor) {
  for (float& element : x.values()) element *= factor;
  return x;
}

void softmax(std::vector<float>& scores) {
  const float largest = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - largest);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= total;
}

Matrix slice(const graph::Slice& op, const Matrix& x) {
  Matrix y(x.rows(), x.columns() / op.period * op.count);
  for (size_t i = 0; i < y.values().size(); ++i) y.values()[i] = x.values()[op.source_of(i)];
  return y;
}

Matrix multiply(const Matrix& a, Matrix b) {
  const size_t repeats = b.columns() / a.columns();
  for (size_t i = 0; i < b.values().size(); ++i) b.values()[i] *= a.values()[i / repeats];
  return b;
}

// In ascending order.
std::vector<size_t> places_of_largest(std::span<const float> values, size_t count) {
  std::vector<size_t> places = checkpoint::consecutive_rows(0, values.size());
  std::ranges::stable_sort(places, std::greater(), [&](size_t place) {
    return std::isnan(values[place]) ? -INFINITY : values[place];
  });
  places.resize(count);
  std::ranges::sort(places);
  return places;
}

std::vector<size_t> choose_experts(const graph::TopKRouter& op, std::span<const float> logits) {
  std::vector<float> biased = op.biases(logits.size());
  std::ranges::transform(logits, biased, biased.begin(), std::plus());
  if (op.groups == 1) return places_of_largest(biased, op.top_k);

  const size_t size = logits.size() / op.groups;
  std::vector<float> sums;
  for (size_t first = 0; first < biased.size(); first += size) {
    const std::vector<size_t> two = places_of_largest(std::span(biased).subspan(first, size), 2);
    sums.push_back(biased[first + two[0]] + biased[first + two[1]]);
  }
  const std::vector<size_t> groups = places_of_largest(sums, op.top_groups);
  for (size_t expert = 0; expert < biased.size(); ++expert) {
    if (std::ranges::count(groups, expert / size) == 0) biased[expert] = -INFINITY;
  }
  return places_of_largest(biased, op.top_k);
}

Matrix route(const graph::TopKRouter& op, const Matrix& logits) {
  const std::vector<float> factors = op.factors(logits.columns());
  Matrix routes(logits.rows(), 2 * op.top_k);
  for (size_t row = 0; row < logits.rows(); ++row) {
    const std::vector<size_t> experts = choose_experts(op, logits.row(row));
    std::vector<float> scores(logits.row(row).begin(), logits.row(row).end());
    if (op.scoring == graph::TopKRouter::Scoring::kSoftmax) softmax(scores);
    float total = graph::TopKRouter::kEpsilon;
    for (const size_t expert : experts) total += scores[expert];
    for (size_t slot = 0; slot < op.top_k; ++slot) {
      const size_t expert = experts[slot];
      routes.row(row)[slot] = static_cast<float>(expert);
      routes.row(row)[op.top_k + slot] =
          scores[expert] / (op.renormalize ? total : 1) * factors[expert];
    }
  }
  return routes;
}

}  // namespace

Matrix Evaluator::evaluate(const graph::Op& op, std::span<const Matrix* const> inputs,
                           const Step& step) {
  return std::visit(
      Overloaded{
          [&](const graph::Embedding& embedding) { return embed(embedding, step); },
          [&](const graph::PositionEmbedding& table) { return embed_positions(table, step); },
          [&](const graph::HeadLinear& heads) { return head_linear(heads, *inputs[0]); },
          [&](const graph::Clamp& bounds) { return clamped(bounds, *inputs[0]); },
          [&](const graph::Norm& norm) { return normalize(norm, *inputs[0]); },
          [&](const graph::Linear& projection) { return linear(projection, *inputs[0]); },
          [&](const graph::Rope& rotation) { return rope(rotation, *inputs[0], step); },
          [&](const graph::Attention& attention) {
            write_kv(attention.cache, *inputs[1], *inputs[2], step);
            return attend(attention, *inputs[0], step);
          },
          [&](const graph::Convolution& taps) { return convolve(taps, *inputs[0], step); },
          [&](const graph::GatedDelta& delta) { return recur(delta, inputs, step); },
          [&](const graph::TopKRouter& choice) { return route(choice, *inputs[0]); },
          [&](const graph::Dispatch&) { return apply_experts(op, *inputs[0], *inputs[1]); },
          [&](const graph::Combine&) { return apply_experts(op, *inputs[0], *inputs[1]); },
          [&](const graph::Slice& columns) { return slice(columns, *inputs[0]); },
          [&](const graph::Unary& kind) { return unary(kind, *inputs[0]); },
          [&](const graph::Glu& kind) { return glu(kind, *inputs[0], *inputs[1]); },
          [&](const graph::Mul&) { return multiply(*inputs[0], *inputs[1]); },
          [&](const graph::Scale& scale) { return scaled(*inputs[0], scale.factor); },
          [&](const graph::Add&) { return combine(*inputs[0], *inputs[1], std::plus()); },
          [&](const graph::SelectOutputs&) { return join(1, *inputs[0], step); },
          [&](const graph::PatchMerge& rows) { return join(rows.count, *inputs[0], step); },
          [&](const graph::Concat&) { return concat(inputs); },
          [&](const graph::Input& columns) { return input(columns, step); },
          [&](const graph::Inject& columns) { return inject(columns, *inputs[0], step); },
          [](const graph::AllGather&) -> Matrix { fail("the reference runs only whole graphs"); },
      },
      op);
}

void Evaluator::copy(const BlockCopy& blocks) {
  const auto copy_all = [&](auto& contents, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const auto found = contents.find({i, blocks.from});
      if (found != contents.end()) contents[{i, blocks.to}] = found->second;
    }
  };
  copy_all(blocks_, caches_.size());
  copy_all(states_, state_shapes_.size());
}

Matrix Evaluator::embed(const graph::Embedding& op, const Step& step) const {
  Matrix y(0, op.table.columns());
  for (const TokenId token : step.tokens) y.append(op.table.read_rows(token, 1).row(0));
  if (op.low_rank) add_low_rank(*op.low_rank, embed({op.low_rank->down}, step), y);
  return y;
}

Matrix Evaluator::linear(const graph::Linear& op, const Matrix& x) const {
  Matrix y = matmul(op.weight, x);
  if (op.low_rank) add_low_rank(*op.low_rank, matmul(op.low_rank->down, x), y);
  const std::vector<float> bias = op.bias ? op.bias->read_all() : std::vector<float>(y.columns());
  for (size_t i = 0; i < y.values().size(); ++i) y.values()[i] += bias[i % y.columns()];
  return y;
}

Matrix Evaluator::head_linear(const graph::HeadLinear& op, const Matrix& x) const {
  std::vector<Matrix> parts;
  for (size_t head = 0; head < op.matrices.size(); ++head) {
    const auto columns = [&](Range range) {
      return slice({x.columns(), head * op.head_size + range.first, range.count}, x);
    };
    if (op.copied.count > 0) parts.push_back(columns(op.copied));
    parts.push_back(matmul(op.matrices[head], columns(op.multiplied)));
  }
  std::vector<const Matrix*> pointers(parts.size());
  std::iota(pointers.begin(), pointers.end(), parts.data());
  return concat(pointers);
}

void Evaluator::add_low_rank(const graph::LowRank& low_rank, Matrix reduced, Matrix& y) const {
  for (float& value : reduced.values()) value *= low_rank.scale;
  y = combine(std::move(y), matmul(low_rank.up, reduced), std::plus());
  for (size_t i = 0; i < y.values().size() && !low_rank.gains.empty(); ++i)
    y.values()[i] *= low_rank.gains[i % y.columns()];
}

Matrix Evaluator::matmul(const graph::Weight& matrix, const Matrix& x) const {
  constexpr size_t kChannelsAtOnce = 16;
  Matrix y(x.rows(), matrix.rows());
  if (x.rows() == 0) return y;
  pool_.for_each(ceil_div(y.columns(), kChannelsAtOnce), [&](size_t part, size_t /*thread*/) {
    const size_t first = part * kChannelsAtOnce;
    const Matrix weight = matrix.read_rows(first, std::min(kChannelsAtOnce, y.columns() - first));
    for (size_t row = 0; row < x.rows(); ++row) {
      for (size_t i = 0; i < weight.rows(); ++i) {
        y.row(row)[first + i] = dot(x.row(row), weight.row(i));
      }
    }
  });
  return y;
}

Matrix Evaluator::apply_experts(const graph::Op& op, const Matrix& x, const Matrix& routes) const {
  const std::span<const graph::Node> experts = experts_of(op);
  const bool combines = graph::is_one_of<graph::Combine>(op);
  const size_t top_k = routes.columns() / 2;
  const size_t inputs = matrix_of(experts[0])->columns();
  const size_t outputs = matrix_of(experts[0])->rows();
  std::map<size_t, std::vector<std::pair<size_t, size_t>>> takers;  // Rows and slots, by expert.
  for (size_t row = 0; row < x.rows(); ++row) {
    for (size_t slot = 0; slot < top_k; ++slot) {
      takers[static_cast<size_t>(routes.row(row)[slot])].emplace_back(row, slot);
    }
  }

  Matrix y(x.rows(), combines ? outputs : top_k * outputs);
  for (const auto& [expert, picks] : takers) {
    Matrix gathered;
    for (const auto& [row, slot] : picks) {
      gathered.append(x.row(row).subspan(combines ? slot * inputs : 0, inputs));
    }
    const Matrix results = linear(std::get<graph::Linear>(experts[expert].op), gathered);
    for (size_t i = 0; i < picks.size(); ++i) {
      const auto [row, slot] = picks[i];
      const float share = combines ? routes.row(row)[top_k + slot] : 1;
      const std::span<float> out = y.row(row).subspan(combines ? 0 : slot * outputs, outputs);
      for (size_t j = 0; j < outputs; ++j) out[j] += share * results.row(i)[j];
    }
  }
  return y;
}

void Evaluator::carry(size_t state, const Step& step,
                      const std::function<void(size_t row, std::span<float> state)>& advance) {
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
    std::vector<float>& values = states_[{state, chunk.state.front()}];
    if (position == 0) values.assign(state_shapes_[state].bytes() / sizeof(float), 0);
    advance(row, values);
    for (const Snapshot& snapshot : chunk.snapshots) {
      if (snapshot.length == position + 1) states_[{state, snapshot.blocks.front()}] = values;
    }
  });
}

Matrix Evaluator::convolve(const graph::Convolution& op, const Matrix& x, const Step& step) {
  const Matrix taps = op.taps.read_rows(0, op.taps.rows());
  Matrix y(x.rows(), x.columns());
  carry(op.state, step, [&](size_t row, std::span<float> state) {
    reference::convolve(taps, x.row(row), state, y.row(row));
  });
  return y;
}

Matrix Evaluator::recur(const graph::GatedDelta& op, std::span<const Matrix* const> inputs,
                        const Step& step) {
  const size_t size = op.key_size * op.value_size;
  Matrix y(inputs[2]->rows(), inputs[2]->columns());
  carry(op.state, step, [&](size_t row, std::span<float> state) {
    const std::vector<DeltaToken> heads = split_heads(op, inputs, row);
    pool_.for_each(heads.size(), [&](size_t head, size_t /*thread*/) {
      reference::recur(heads[head], state.subspan(head * size, size),
                       y.row(row).subspan(head * op.value_size, op.value_size));
    });
  });
  return y;
}

void Evaluator::write_kv(size_t cache, const Matrix& keys, const Matrix& values, const Step& step) {
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
    CacheBlock& block = blocks_[block_of(cache, chunk, position)];
    if (block.keys.rows() == 0) block.keys = block.values = Matrix(kBlockTokens, keys.columns());
    std::ranges::copy(keys.row(row), block.keys.row(position % kBlockTokens).begin());
    std::ranges::copy(values.row(row), block.values.row(position % kBlockTokens).begin());
  });
}

Matrix Evaluator::attend(const graph::Attention& op, const Matrix& queries,
                         const Step& step) const {
  const size_t size = caches_[op.cache].head_size;
  const size_t heads_per_key = op.heads / caches_[op.cache].heads;
  const std::vector<float> sinks = op.sinks ? op.sinks->read_all() : std::vector<float>();
  Matrix y(queries.rows(), queries.columns());
  for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
    std::vector<std::span<const float>> keys;
    std::vector<std::span<const float>> values;
    const size_t end = op.end_of_visible(position, chunk.end(), step.rest_of_image(row));
    for (size_t seen = op.first_visible(position); seen < end; ++seen) {
      const CacheBlock& block = blocks_.at(block_of(op.cache, chunk, seen));
      keys.push_back(block.keys.row(seen % kBlockTokens));
      values.push_back(block.values.row(seen % kBlockTokens));
    }
    pool_.for_each(op.heads, [&](size_t head, size_t /*thread*/) {
      const size_t shared = head / heads_per_key * size;
      const std::span<const float> query = queries.row(row).subspan(head * size, size);
      std::vector<float> weights(keys.size());
      for (size_t t = 0; t < keys.size(); ++t) {
        weights[t] = dot(query, keys[t].subspan(shared, size)) * op.scale;
      }
      if (op.sinks) weights.push_back(sinks[head]);
      softmax(weights);
      const std::span<float> out = y.row(row).subspan(head * size, size);
      for (size_t t = 0; t < keys.size(); ++t) {
        for (size_t i = 0; i < size; ++i) out[i] += weights[t] * values[t][shared + i];
      }
    });
  });
  return y;
}

}  // namespace isoline::backends::reference
