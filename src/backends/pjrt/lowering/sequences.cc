#include <cmath>

#include "backends/pjrt/lowering/segment.h"

namespace isoline::backends::pjrt {
namespace {

using enum Feed::Kind;

// [sequences, 1]
Tensor first_positions(Scope& scope) { return slice(scope.feed(kPositions), 1, {0, 1}); }

Tensor lengths(Scope& scope) { return reshape(scope.feed(kLengths), {scope.shape.sequences, 1}); }

// Adds the rows to a store, and returns all that their sequences have there:
// [sequences, context, heads, size].
Tensor remember(Scope& scope, size_t index, const Tensor& rows, const Parameter& scales,
                const Tensor& is_written) {
  const auto [sequences, tokens, context, outputs] = scope.shape;
  const graph::KvCache& cache = scope.target.graph.caches[index / 2];
  const DType dtype = scope.target.rounding.cache;
  Tensor heads = reshape(rows, {rows.dim(0), cache.heads, cache.head_size});
  const Tensor scale = scales ? scope.parameter(scales) : Tensor{};
  if (scales) heads = heads * (1 / scale);

  Tensor& store = scope.store(index);
  const Dims dims = store.dims();
  const Tensor slots = scope.feed(kSlots);
  const Tensor bits = reshape(encode(heads, dtype), rows.dims());
  store = reshape(put(reshape(store, {dims[0] * dims[1], dims[2]}), slots, bits), dims);

  const Tensor found = take(store, scope.feed(kTables));
  const Tensor all =
      decode(reshape(found, {sequences, context, cache.heads, cache.head_size}), dtype);
  // What lies past a sequence's end may be another's NaN, which a weight of zero would not hide.
  return select(reshape(is_written, {sequences, context, 1, 1}), scales ? all * scale : all, 0);
}

// [sequences, heads, rows, columns]
Tensor read_state(Scope& scope, size_t index) {
  const graph::RecurrentState& state = scope.target.graph.states[index];
  const size_t sequences = scope.shape.sequences;
  const Tensor& store = scope.store(scope.target.stores.first_state + index);
  const Tensor pieces = take(store, scope.feed(kStates));
  const Tensor flat = slice(reshape(pieces, {sequences, pieces.type.count() / sequences}), 1,
                            {0, state.bytes() / sizeof(float)});
  const Tensor kept = select(compare(first_positions(scope), "GT", 0), flat, 0);
  return reshape(kept, {sequences, state.heads, state.rows, state.columns});
}

void write_state(Scope& scope, size_t index, const Tensor& state) {
  const size_t sequences = scope.shape.sequences;
  const size_t blocks = scope.target.geometry.state_blocks;
  Tensor& store = scope.store(scope.target.stores.first_state + index);
  const Tensor flat = reshape(state, {sequences, state.type.count() / sequences});
  const Tensor pieces =
      reshape(pad_to(flat, 1, blocks * store.dim(1)), {sequences, blocks, store.dim(1)});
  store = put(store, scope.feed(kStates), pieces);
  if (scope.shape.tokens > 1) store = put(store, scope.feed(kSnapshots), pieces);
}

}  // namespace

Tensor lower_attention(Scope& scope, const graph::Attention& op, const NodeParameters& own,
                       const Tensors& inputs) {
  const auto [sequences, tokens, context, outputs] = scope.shape;
  const size_t shared = scope.target.graph.caches[op.cache].heads;
  const size_t size = scope.target.graph.caches[op.cache].head_size;
  const size_t group = op.heads / shared;
  const Tensor starts = first_positions(scope);
  const Tensor ends = starts + lengths(scope);
  const Tensor is_written = compare(iota(scope.program, {sequences, context}, 1), "LT", ends);
  const Tensor keys = remember(scope, 2 * op.cache, inputs[1], own.first, is_written);
  const Tensor values = remember(scope, 2 * op.cache + 1, inputs[2], own.second, is_written);

  const Tensor scaled = rounded(inputs[0] * op.scale, scope.target.rounding.operands);
  const Tensor queries =
      reshape(transpose(reshape(scaled, {sequences, tokens, shared, group, size}), {0, 2, 3, 1, 4}),
              {sequences, shared, group * tokens, size});
  const Tensor scores = reshape(matmul(queries, transpose(keys, {0, 2, 1, 3})),
                                {sequences, shared, group, tokens, context});

  Tensor is_seen = reshape(is_written, {sequences, 1, 1, 1, context});
  if (op.causal) {
    const Tensor positions = reshape(scope.feed(kPositions), {sequences, 1, 1, tokens, 1});
    const Tensor age = positions - iota(scope.program, {context}, 0);
    is_seen = compare(age, "GE", 0);
    if (op.window && *op.window < context) {
      is_seen = is_seen & compare(age, "LT", static_cast<double>(*op.window));
    }
  }
  Tensor seen = select(is_seen, scores, -INFINITY);
  if (op.sinks) {
    const Tensor sinks = reshape(scope.parameter(own.bias), {1, shared, group, 1, 1});
    seen = concat({seen, stretch(sinks, {sequences, shared, group, tokens, 1})}, 4);
  }
  const Tensor weights =
      reshape(slice(softmax(seen), 4, {0, context}), {sequences, shared, group * tokens, context});
  const Tensor mixed = reshape(matmul(weights, transpose(values, {0, 2, 3, 1})),
                               {sequences, shared, group, tokens, size});
  return reshape(transpose(mixed, {0, 3, 1, 2, 4}), inputs[0].dims());
}

Tensor lower_convolution(Scope& scope, const graph::Convolution& op, const NodeParameters& own,
                         const Tensor& x) {
  const auto [sequences, tokens, context, outputs] = scope.shape;
  const size_t channels = x.dim(1);
  const size_t past = op.taps.columns() - 1;
  Tensor window = reshape(x, {sequences, tokens, channels});
  if (past > 0) {
    window = concat({reshape(read_state(scope, op.state), {sequences, past, channels}), window}, 1);
    const Dims dims{sequences, past};
    const Tensor firsts = iota(scope.program, dims, 0) * static_cast<double>(past + tokens);
    const Tensor ends = firsts + lengths(scope);
    const Tensor latest = ends + iota(scope.program, dims, 1);
    write_state(scope, op.state,
                take(reshape(window, {sequences * (past + tokens), channels}), latest));
  }
  const Tensor taps = scope.parameter(own.first);
  Tensor y;
  for (size_t tap = 0; tap <= past; ++tap) {
    const Tensor gains = reshape(slice(taps, 2, {tap, 1}), {channels});
    const Tensor term = slice(window, 1, {tap, tokens}) * gains;
    y = tap == 0 ? term : y + term;
  }
  return reshape(silu(y), x.dims());
}

Tensor lower_gated_delta(Scope& scope, const graph::GatedDelta& op, const NodeParameters& own,
                         const Tensors& inputs) {
  const size_t sequences = scope.shape.sequences;
  const size_t tokens = scope.shape.tokens;
  const size_t heads = op.value_heads();
  // [tokens, sequences, heads, rows, columns]
  const auto by_token = [&](const Tensor& x, size_t rows, size_t columns) {
    return transpose(reshape(x, {sequences, tokens, heads, rows, columns}), {1, 0, 2, 3, 4});
  };
  const auto with_length = [&](const Tensor& x, double length) {
    const Tensor each = reshape(x, {x.dim(0), op.key_heads, 1, op.key_size});
    const Tensor scale = length / unary("sqrt", sum(each * each, 3) + graph::GatedDelta::kEpsilon);
    const Dims repeated{x.dim(0), op.key_heads, heads / op.key_heads, op.key_size};
    return by_token(stretch(each * scale, repeated), op.key_size, 1);
  };
  const Tensor queries = with_length(inputs[0], 1 / std::sqrt(op.key_size));
  const Tensor keys = with_length(inputs[1], 1);
  const Tensor values = by_token(inputs[2], 1, op.value_size);
  const Tensor strengths = by_token(sigmoid(inputs[3]), 1, 1);
  const Tensor rates = unary("negate", unary("exponential", scope.parameter(own.first)));
  const Tensor steps = softplus(inputs[4] + scope.parameter(own.second));
  const Tensor decays = by_token(unary("exponential", rates * steps), 1, 1);
  const Tensor counts = reshape(lengths(scope), {sequences, 1, 1, 1});

  const auto advance = [&](const Tensor& token, const Tensors& carried) {
    const Tensor key = row_at(keys, token);
    const Tensor decayed = carried[0] * row_at(decays, token);
    const Tensor recalled = sum(decayed * key, 2);
    const Tensor surprise = row_at(values, token) - recalled;
    const Tensor state = decayed + key * (row_at(strengths, token) * surprise);
    const Tensor result = sum(state * row_at(queries, token), 2);
    return Tensors{select(compare(token, "LT", counts), state, carried[0]),
                   with_row_at(carried[1], token, result)};
  };
  const Tensors ends =
      repeat(tokens, {read_state(scope, op.state), filled(scope.program, values.type, 0)}, advance);
  write_state(scope, op.state, ends[0]);
  return reshape(transpose(ends[1], {1, 0, 2, 3, 4}), inputs[2].dims());
}

}  // namespace isoline::backends::pjrt
