#include <cmath>

#include "backends/pjrt/lowering/segment.h"
#include "checkpoint/rotation.h"

namespace isoline::backends::pjrt {
namespace {

using enum Element;

// Which of a stack's matrices are wanted, or which rows of its only one. By default, all.
struct Pick {
  std::optional<Tensor> matrices;
  std::optional<Tensor> rows;
};

// As checkpoint::rotate does, or unrotate, along the last of three axes.
Tensor rotated(const Tensor& x, bool is_inverse) {
  constexpr size_t kRun = checkpoint::kRotatedRun;
  const size_t columns = checkpoint::rotated_columns(x.dim(2));
  if (columns == 0) return x;
  const Tensor to = iota(*x.program, {1, kRun, kRun}, is_inverse ? 2 : 1);
  const Tensor from = iota(*x.program, {1, kRun, kRun}, is_inverse ? 1 : 2);
  // An entry's sign is the parity of these bits: the butterflies', and then the gain's.
  const Tensor bits = (to & from) | (from & from >> 3) << 6;
  Tensor count = bits;
  for (int shift = 1; shift < 9; ++shift) count = count + (bits >> shift);
  const Tensor matrix = (1 - 2 * convert(count & 1, kF32)) * checkpoint::rotation_gain(0);

  const Dims runs{1, x.dim(0) * x.dim(1) * columns / kRun, kRun};
  const Tensor y = reshape(matmul(reshape(slice(x, 2, {0, columns}), runs), matrix),
                           {x.dim(0), x.dim(1), columns});
  return columns == x.dim(2) ? y : concat({y, slice(x, 2, {columns, x.dim(2) - columns})}, 2);
}

// Multiplies by one node's matrices: [matrices, m, inputs] to [matrices, m, outputs].
class Multiplier {
 public:
  Multiplier(Scope& scope, Pick pick) : scope_(scope), pick_(std::move(pick)) {}

  Tensor apply(const NodeParameters& own, const Tensor& x) {
    Tensor y = times(x, own.matrices);
    if (own.low_rank) y = add_low_rank(*own.low_rank, times(x, own.low_rank->down), y);
    return own.bias ? y + picked(own.bias) : y;
  }

  Tensor add_low_rank(const LowRankStack& low_rank, const Tensor& reduced, const Tensor& y) {
    const Tensor added = times(reduced * picked(low_rank.scales), low_rank.up);
    const Tensor both = y + added;
    return both * picked(low_rank.gains);
  }

  // [matrices, rows, columns], in float32.
  Tensor values_of(const MatrixStack& stack) {
    const Tensor values = stored_values_of(stack);
    return with_factors(is_rotated(stack) ? rotated(values, true) : values, stack);
  }

 private:
  static bool is_rotated(const MatrixStack& stack) {
    return stack.format && stack.format->is_rotated;
  }

  Tensor with_factors(const Tensor& x, const MatrixStack& stack) {
    if (!stack.column_factors) return x;
    const Tensor factors = picked(stack.column_factors);
    return x * reshape(factors, {factors.dim(0), 1, stack.columns});
  }

  // Before the rotation and the column factors.
  Tensor stored_values_of(const MatrixStack& stack) {
    Tensor values = picked_rows(stack.values);
    if (!stack.format) return decode(bitcast(values, storage_of(stack.dtype)), stack.dtype);
    const checkpoint::Code code = stack.format->code;
    if (bits_of(code) <= 4) {
      values = slice(concat({values & 0x0F, values >> 4}, 2), 2, {0, stack.columns});
    }
    values = decode(values, code);
    const std::optional<Tensor> groups =
        stack.groups ? std::optional(picked(stack.groups)) : std::nullopt;
    if (stack.zeros) {
      values = values - by_column(convert(picked_rows(stack.zeros), kF32), stack, groups);
    } else if (is_integer(code) && !stack.offsets) {
      values = values - middle_of(code);
    }
    values = values * by_column(picked_rows(stack.scales), stack, groups);
    return stack.offsets ? values - by_column(picked_rows(stack.offsets), stack, groups) : values;
  }

  Tensor times(const Tensor& x, const MatrixStack& stack) {
    const DType operands = scope_.target.rounding.operands;
    const bool is_native = !stack.format && stack.dtype == DType::kBf16 && operands == stack.dtype;
    const Tensor weights = is_native           ? picked(stack.values)
                           : is_rotated(stack) ? stored_values_of(stack)
                                               : values_of(stack);
    Tensor inputs = is_native ? bitcast(encode(x, operands), kBf16) : rounded(x, operands);
    // That costs far less than unrotating the weights.
    if (is_rotated(stack)) inputs = rotated(with_factors(inputs, stack), false);
    const size_t count = weights.dim(0);
    if (inputs.dim(0) == count) return matmul(inputs, weights);
    // All the matrices have the same inputs, and so make one tall matrix.
    const Tensor y = matmul(inputs, reshape(weights, {1, count * weights.dim(1), weights.dim(2)}));
    return transpose(reshape(y, {x.dim(1), count, weights.dim(1)}), {1, 0, 2});
  }

  Tensor picked(const Parameter& parameter) {
    const Tensor all = scope_.parameter(parameter);
    return pick_.matrices ? take(all, *pick_.matrices) : all;
  }

  Tensor picked_rows(const Parameter& parameter) {
    const Tensor all = picked(parameter);
    return pick_.rows ? take(reshape(all, {all.dim(1), all.dim(2)}), *pick_.rows) : all;
  }

  // From [matrices, rows, groups] to [matrices, rows, columns].
  Tensor by_column(const Tensor& by_group, const MatrixStack& stack,
                   const std::optional<Tensor>& groups) {
    const size_t count = by_group.dim(0);
    const size_t rows = by_group.dim(1);
    const size_t width = by_group.dim(2);
    if (width == 1) return by_group;
    if (groups) {
      const Tensor table = reshape(transpose(by_group, {0, 2, 1}), {count * width, rows});
      const Tensor firsts = iota(scope_.program, groups->dims(), 0) * static_cast<double>(width);
      return transpose(take(table, firsts + *groups), {0, 2, 1});
    }
    const size_t group = stack.format->group;
    const Tensor repeated =
        stretch(reshape(by_group, {count, rows, width, 1}), {count, rows, width, group});
    return slice(reshape(repeated, {count, rows, width * group}), 2, {0, stack.columns});
  }

  Scope& scope_;
  Pick pick_;
};

// Runs every expert on every row, and keeps what was routed. Static shapes allow no less without
// dropping tokens.
Tensor run_all_experts(Scope& scope, const NodeParameters& own, const Tensor& x,
                       const Tensor& choices) {
  const size_t experts = own.matrices.values.type.dims[0];
  const size_t rows = choices.dim(0);
  const size_t width = own.matrices.columns;
  Tensor inputs = reshape(slice(x, 1, {0, 1}), {1, rows, width});
  for (size_t slot = 1; slot < x.dim(1); ++slot) {
    const Tensor choice = reshape(slice(choices, 1, {slot, 1}), {1, rows, 1});
    const Tensor is_chosen = compare(iota(scope.program, {experts, rows, 1}, 0), "EQ", choice);
    inputs = select(is_chosen, reshape(slice(x, 1, {slot, 1}), {1, rows, width}), inputs);
  }
  const Tensor y = Multiplier(scope, {}).apply(own, inputs);
  const Tensor firsts = choices * static_cast<double>(rows);
  return take(reshape(y, {experts * rows, y.dim(2)}),
              firsts + iota(scope.program, choices.dims(), 0));
}

// Reads the weights of each row's own experts.
Tensor run_chosen_experts(Scope& scope, const NodeParameters& own, const Tensor& x,
                          const Tensor& choices) {
  const size_t picks = choices.type.count();
  const size_t width = own.matrices.columns;
  const Tensor inputs =
      reshape(stretch(x, {choices.dim(0), choices.dim(1), width}), {picks, 1, width});
  const Tensor y = Multiplier(scope, {reshape(choices, {picks})}).apply(own, inputs);
  return reshape(y, {choices.dim(0), choices.dim(1), y.dim(2)});
}

}  // namespace

Tensor lower_embedding(Scope& scope, const graph::Embedding& op, const NodeParameters& own) {
  const Tensor tokens = scope.feed(Feed::Kind::kTokens) - static_cast<double>(op.first_token);
  const Tensor rows =
      binary("minimum", binary("maximum", tokens, 0), static_cast<double>(op.table.rows() - 1));
  Multiplier table(scope, {.rows = reshape(rows, {1, rows.dim(0)})});
  Tensor y = table.values_of(own.matrices);
  if (own.low_rank) {
    y = Multiplier(scope, {}).add_low_rank(*own.low_rank, table.values_of(own.low_rank->down), y);
  }
  return reshape(y, {y.dim(1), y.dim(2)});
}

Tensor lower_linear(Scope& scope, const NodeParameters& own, const Tensor& x) {
  const Tensor y = Multiplier(scope, {}).apply(own, reshape(x, {1, x.dim(0), x.dim(1)}));
  return reshape(y, {y.dim(1), y.dim(2)});
}

// Neuron has no sort, so each expert counts those that beat it.
Tensor lower_route(Scope& scope, const graph::TopKRouter& op, const NodeParameters& parameters,
                   const Tensor& logits) {
  Program& program = *logits.program;
  const size_t rows = logits.dim(0);
  const size_t experts = logits.dim(1);
  const Tensor biased = op.bias ? logits + scope.parameter(parameters.bias) : logits;
  const Tensor ordered = select(compare(biased, "EQ", biased), biased, -INFINITY);
  const Tensor own = reshape(ordered, {rows, experts, 1});
  const Tensor other = reshape(ordered, {rows, 1, experts});
  const Tensor others = iota(program, {experts, experts}, 1);
  const Tensor selves = iota(program, {experts, experts}, 0);
  const Tensor is_earlier = compare(others, "LT", selves);
  const Tensor as_earlier = is_earlier & compare(other, "GE", own);
  const Tensor beats = select(compare(others, "GT", selves), compare(other, "GT", own), as_earlier);
  const Tensor is_chosen =
      reshape(compare(sum(convert(beats, kF32), 2), "LT", static_cast<double>(op.top_k)),
              {rows, 1, experts});
  const Tensor slots = reshape(sum(convert(is_chosen & is_earlier, kF32), 2), {rows, 1, experts});

  const Dims dims{rows, op.top_k, experts};
  const Tensor is_in_slot = is_chosen & compare(slots, "EQ", convert(iota(program, dims, 1), kF32));
  const auto by_slot = [&](const Tensor& by_expert) {
    return reshape(sum(select(is_in_slot, by_expert, 0), 2), {rows, op.top_k});
  };
  const Tensor numbers = by_slot(convert(iota(program, dims, 2), kF32));
  const bool by_softmax = op.scoring == graph::TopKRouter::Scoring::kSoftmax;
  Tensor shares = by_slot(reshape(by_softmax ? softmax(logits) : logits, {rows, 1, experts}));
  if (op.renormalize) shares = shares / (sum(shares, 1) + graph::TopKRouter::kEpsilon);
  if (op.expert_scales) shares = shares * by_slot(scope.parameter(parameters.first));
  return concat({numbers, shares * op.scale}, 1);
}

Tensor lower_experts(Scope& scope, const NodeParameters& own, const Tensors& inputs,
                     bool combines) {
  const Tensor& routes = inputs[1];
  const size_t rows = routes.dim(0);
  const size_t top_k = routes.dim(1) / 2;
  const Tensor choices = to_integers(slice(routes, 1, {0, top_k}));
  const Tensor x = reshape(inputs[0], {rows, combines ? top_k : 1, own.matrices.columns});
  const bool are_few = rows * top_k <= own.matrices.values.type.dims[0];
  const Tensor y = (are_few ? run_chosen_experts : run_all_experts)(scope, own, x, choices);
  if (!combines) return reshape(y, {rows, top_k * y.dim(2)});
  const Tensor shares = reshape(slice(routes, 1, {top_k, top_k}), {rows, top_k, 1});
  return reshape(sum(y * shares, 1), {rows, y.dim(2)});
}

}  // namespace isoline::backends::pjrt
