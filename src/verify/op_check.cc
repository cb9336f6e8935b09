#include "verify/op_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/range.h"
#include "verify/activation_quantization.h"

namespace isoline::verify {
namespace {

using graph::ValueId;
using graph::Weight;

// Less than a panel and prime, so the sample reaches every panel and moves through every lane.
constexpr size_t kSampleStride = 61;
constexpr size_t kRowsInMemory = 512;  // Of a matrix, as floats.
// Below this a backend may have flushed a denormal somewhere.
constexpr float kNegligible = 1e-30F;

bool starts_with_matmul(const graph::Group& group) {
  return traits_of(group.nodes[0]->op).is_matmul;
}

Matrix columns_of(const Matrix& x, const std::vector<size_t>& columns) {
  Matrix result(x.rows(), columns.size());
  for (size_t row = 0; row < x.rows(); ++row) {
    for (size_t i = 0; i < columns.size(); ++i) result.row(row)[i] = x.row(row)[columns[i]];
  }
  return result;
}

// Some rows of a matrix, rounded as the backend was asked to round them.
Weight rows_of(const Weight& weight, checkpoint::Rows rows, std::optional<DType> rounding,
               ThreadPool& pool) {
  const size_t parts = std::min(pool.size(), rows.size());
  Matrix values(rows.size(), weight.columns());
  pool.for_each(parts, [&](size_t part, size_t /*thread*/) {
    const auto [first, count] = Range{0, rows.size()}.part(part, parts);
    Matrix some = weight.read_rows(rows.subspan(first, count));
    if (rounding && rounding != weight.dtype() && !weight.quantization()) {
      for (float& value : some.values()) value = round_to(*rounding, value);
    }
    std::ranges::copy(some.values(), values.row(first).data());
  });
  return checkpoint::weight_of(weight.name(), std::move(values));
}

Weight elements_of(const Weight& vector, const std::vector<size_t>& elements) {
  return checkpoint::weight_of(vector.name(), columns_of(vector.read_rows(0, 1), elements));
}

std::vector<size_t> all_below(size_t count) { return checkpoint::consecutive_rows(0, count); }

}  // namespace

std::optional<std::string> OpCheck::check(const backends::Trace& trace,
                                          const backends::Step& step) {
  if (!evaluator_) {
    evaluator_.emplace(trace.graph, rounding_, pool_);
    readers_ = graph::readers_of(trace.graph);
  }
  for (const ValueId output : trace.group.outputs) {
    const Matrix whole = trace.read(output);
    const Channels channels = choose_channels(trace.group, whole);
    const size_t at_once = starts_with_matmul(trace.group) ? kRowsInMemory : channels.size();
    for (size_t first = 0; first < channels.size(); first += at_once) {
      const auto some =
          std::span(channels).subspan(first, std::min(at_once, channels.size() - first));
      auto fault = compare(trace, step, output, whole, {some.begin(), some.end()});
      if (fault) return fault;
    }
  }
  return std::nullopt;
}

std::optional<std::string> OpCheck::compare(const backends::Trace& trace,
                                            const backends::Step& step, ValueId output,
                                            const Matrix& whole, const Channels& channels) {
  const Matrix actual = columns_of(whole, channels);
  Bounded expected = expect(trace, step, output, channels);
  if (graph::only_feeds_matmuls(output, readers_[output]))
    expected.round_to(rounding_.traced_operands());

  for (size_t i = 0; i < actual.values().size(); ++i) {
    const float got = actual.values()[i];
    const float wanted = expected.value.values()[i];
    const float allowed = expected.error.values()[i] + kNegligible;
    const bool is_checked = is_sampled(trace.group, i / channels.size(), actual.rows());
    if (is_checked) ++values_compared_;
    if (std::isfinite(got) && (!is_checked || std::abs(got - wanted) <= allowed)) continue;
    const size_t row = i / channels.size();
    const std::string place = fmt::format(
        "{}, in {} at position {}, token {}, channel {}", describe(trace, output),
        step.tokens.size() == 1 ? "decode" : "prefill", step.chunks[0].first_position + row,
        step.tokens[row], channels[i % channels.size()]);
    if (!is_checked) return fmt::format("{}: it gives {}", place, got);
    if (std::isfinite(wanted)) {
      return fmt::format("{}: it gives {}, and the reference {} within {:.2g}", place, got, wanted,
                         allowed);
    }
    return fmt::format(
        "{}: the reference gives {} too, so the checkpoint's weights are not finite{}", place,
        wanted, rounding_.cache == DType::kF16 ? ", or need --dtype float32" : "");
  }
  return std::nullopt;
}

std::string OpCheck::describe(const backends::Trace& trace, ValueId output) const {
  const graph::Node& node = trace.group.principal(output);
  const graph::Node& first = *trace.group.nodes[0];
  const Weight* matrix = matrix_of(node);
  if (matrix == nullptr) matrix = matrix_of(linears_of(first)[0]);
  std::string format = "float32";
  if (matrix != nullptr) {
    const bool rounded = rounding_.weights && !matrix->quantization();
    format = fmt::format("weights: {}",
                         rounded ? std::string(name_of(*rounding_.weights)) : matrix->format());
  }
  if (node.as<graph::Attention>() != nullptr) {
    format = fmt::format("{} cache", name_of(rounding_.cache));
  }
  return fmt::format("{} ({}; {}{}; {} kernels)", node.name, trace.group.ops(),
                     node.layer ? fmt::format("layer {}; ", *node.layer) : "", format,
                     trace.kernel);
}

// Only matmuls are costly enough to sample, and all that follows one in its group is per channel.
OpCheck::Channels OpCheck::choose_channels(const graph::Group& group, const Matrix& output) {
  const size_t width = output.columns();
  if (depth_ == Depth::kFull || !starts_with_matmul(group)) return all_below(width);
  // If the sample missed such a value, the next op would get the blame, or none would.
  const std::span<const float> values = output.values();
  const auto broken = std::ranges::find_if_not(values, [](float x) { return std::isfinite(x); });
  if (broken != values.end()) return {static_cast<size_t>(broken - values.begin()) % width};

  Channels channels;
  for (size_t i = samples_taken_++ % kSampleStride; i + 1 < width; i += kSampleStride) {
    channels.push_back(i);
  }
  channels.push_back(width - 1);
  return channels;
}

// Each row has experts of its own, whose weights would have to be read for it alone.
bool OpCheck::is_sampled(const graph::Group& group, size_t row, size_t rows) const {
  return depth_ == Depth::kFull || experts_of(group.nodes[0]->op).empty() || row + 1 == rows;
}

graph::Op OpCheck::op_of(const graph::Node& node) const {
  return adapter_ != nullptr ? adapter_->apply(node) : node.op;
}

// The chosen channels of `value`, computed from the group's inputs.
Bounded OpCheck::expect(const backends::Trace& trace, const backends::Step& step, ValueId value,
                        const Channels& channels) {
  const graph::Node* node = trace.group.producer(value);
  if (node == nullptr) return Bounded::exact(columns_of(trace.read(value), channels));

  const bool per_channel = starts_with_matmul(trace.group) &&
                           traits_of(node->op).reads == graph::OpTraits::Reads::kSameColumn;
  std::vector<Bounded> inputs;
  inputs.reserve(node->inputs.size());
  std::vector<const Bounded*> pointers;
  for (const ValueId input : node->inputs) {
    const Channels needed = per_channel ? channels : all_below(trace.graph.values[input].width);
    pointers.push_back(&inputs.emplace_back(expect(trace, step, input, needed)));
  }

  if (!experts_of(node->op).empty()) {
    return expect_experts(trace, step, *node, inputs[0].value, inputs[1].value, channels);
  }
  graph::Op op = op_of(*node);
  if (auto* heads = std::get_if<graph::HeadLinear>(&op); heads != nullptr && rounding_.weights) {
    for (Weight& matrix : heads->matrices) matrix = matrix.rounded_to(*rounding_.weights);
  }
  if (const auto* linear = std::get_if<graph::Linear>(&op))
    return expect_matmul(*linear, inputs[0], step, channels);
  if (const auto* embedding = std::get_if<graph::Embedding>(&op))
    return expect_embedding(*embedding, step, channels);
  return evaluator_->evaluate(op, pointers, step);
}

Bounded OpCheck::expect_matmul(graph::Linear op, Bounded x, const backends::Step& step,
                               const Channels& channels) {
  // The matmul may have had a copy of its own, which rounded the other way at a tie.
  const bool rounds_here = rounding_.operands != rounding_.traced_operands();
  if (rounds_here) {
    x = Bounded::recomputed(std::move(x.value));
    x.round_to(rounding_.operands);
  }
  const auto matmul = [&](const graph::Linear& linear, const Bounded& input) {
    Bounded y = evaluator_->evaluate(linear, std::array{&input}, step);
    if (!rounds_here) return y;
    const Matrix carried = evaluator_->carried_through(linear.weight, input.error);
    std::ranges::transform(y.error.values(), carried.values(), y.error.values().begin(),
                           std::plus());
    return y;
  };
  Bounded rounded = x;
  const std::optional<checkpoint::Quantization>& format = op.weight.quantization();
  if (format && backends::quantizes_activations(format->code) && rounding_.terms > 0) {
    const size_t terms = backends::residual_terms(*format, rounding_.terms, op.is_lm_head);
    rounded.value = quantize_in_blocks(x.value, {*format, x.value.columns()}, terms);
  }
  op.weight = rows_of(op.weight, channels, rounding_.weights, pool_);
  if (op.bias) op.bias = elements_of(*op.bias, channels);
  if (!op.low_rank) return matmul(op, rounded);

  // An adapter sees the inputs as they were before any rounding to integers.
  const Weight& down = op.low_rank->down;
  Bounded reduced =
      matmul({rows_of(down, all_below(down.rows()), rounding_.lora_weights(), pool_)}, x);
  return evaluator_->add_low_rank(matmul({op.weight}, rounded), std::move(reduced),
                                  narrowed(*op.low_rank, channels), op.bias);
}

Bounded OpCheck::expect_experts(const backends::Trace& trace, const backends::Step& step,
                                const graph::Node& node, const Matrix& x, const Matrix& routes,
                                const Channels& channels) {
  const std::span<const graph::Node> experts = experts_of(node.op);
  const bool combines = node.as<graph::Combine>() != nullptr;
  const size_t top_k = routes.columns() / 2;
  const size_t inputs = matrix_of(experts[0])->columns();
  const size_t outputs = matrix_of(experts[0])->rows();
  // Each term of a combine is rounded into the sum, and then carried by the later ones.
  const float roundoff = combines ? 0x1p-23F * static_cast<float>(top_k + 1) : 0;

  Bounded y = Bounded::exact(Matrix(x.rows(), channels.size()));
  for (size_t row = 0; row < x.rows(); ++row) {
    for (size_t slot = 0; slot < top_k && is_sampled(trace.group, row, x.rows()); ++slot) {
      const size_t origin = combines ? 0 : slot * outputs;
      const auto first = std::ranges::lower_bound(channels, origin);
      Channels own(first, std::ranges::lower_bound(channels, origin + outputs));
      if (own.empty()) continue;
      for (size_t& channel : own) channel -= origin;

      Matrix input;
      input.append(x.row(row).subspan(combines ? slot * inputs : 0, inputs));
      const graph::Op op = op_of(experts[static_cast<size_t>(routes.row(row)[slot])]);
      const Bounded part =
          expect_matmul(std::get<graph::Linear>(op), Bounded::exact(input), step, own);
      const float share = combines ? routes.row(row)[top_k + slot] : 1;
      for (size_t i = 0; i < own.size(); ++i) {
        const size_t at = first - channels.begin() + i;
        const float value = part.value.values()[i];
        y.value.row(row)[at] += share * value;
        y.error.row(row)[at] += share * (part.error.values()[i] + roundoff * std::abs(value));
      }
    }
  }
  return y;
}

Bounded OpCheck::expect_embedding(graph::Embedding op, const backends::Step& step,
                                  const Channels& channels) {
  const std::optional<graph::LowRank> low_rank = std::exchange(op.low_rank, std::nullopt);
  Bounded y = evaluator_->evaluate(op, {}, step);
  if (!low_rank) return y;
  return evaluator_->add_low_rank(std::move(y), evaluator_->shrink_tokens(low_rank->down, step),
                                  narrowed(*low_rank, channels), std::nullopt);
}

graph::LowRank OpCheck::narrowed(graph::LowRank low_rank, const Channels& channels) const {
  low_rank.up = rows_of(low_rank.up, channels, rounding_.lora_weights(), pool_);
  const std::vector<float> gains = std::exchange(low_rank.gains, {});
  for (size_t i = 0; i < channels.size() && !gains.empty(); ++i)
    low_rank.gains.push_back(gains[channels[i]]);
  return low_rank;
}

}  // namespace isoline::verify
