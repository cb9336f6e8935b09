#pragma once

#include "backends/cuda/kernels/activation.h"

// Kernels that work on one token's row, all with the CPU's bits.
namespace isoline::backends::cuda::kernels {

// Turns `a` into the result.
template <uint32_t kCount>
ISOLINE_DEVICE void apply_elementwise(const ElementwiseArgs& args, Floats4 (&a)[kCount], bool has_b,
                                      const Floats4 (&b)[kCount]) {
  const auto change = [&](const auto& into) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kCount; ++i)
      a[i / 4][i % 4] = into(a[i / 4][i % 4], b[i / 4][i % 4]);
  };
  change([&](float x, float /*other*/) { return smaller(args.clamp, x); });
  activate_all(args.fn, a);
  change([&](float x, float other) {
    using Join = ElementwiseArgs::Join;
    const float y = x * args.factor;
    other = larger(-args.clamp, smaller(args.clamp, other)) + args.b_offset;
    const float joined = args.join == Join::kAdd ? y + other : y * other;
    return !has_b ? y : args.join == Join::kReplace ? other : joined;
  });
  if (args.bounds == nullptr) return;
  const auto bounds = load_as<Floats2>(args.bounds);
  change([&](float x, float /*other*/) { return smaller(bounds[1], larger(bounds[0], x)); });
}

// With rows and columns from anywhere. Most ops take the faster way of fused_rows.h.
ISOLINE_DEVICE void elementwise(const ElementwiseArgs& args) {
  const uint32_t row = block_x();
  const uint32_t column = block_y() * kElementwiseThreads + thread_index();
  if (row >= load(&args.rows->count) || column >= args.width) return;
  const StepHeader* step = args.step;
  uint32_t from_row =
      args.selects_outputs ? load(step_array<uint32_t>(step, &step->outputs_at) + row) : row;
  if (args.positions_per_row != 0) {
    const uint32_t position = load(&token_info(step, row)->coordinates[0]);
    from_row = smaller(position / args.positions_per_row, args.last_row);
  }
  const uint32_t from_column = args.columns != nullptr ? load(args.columns + column) : column;
  const float a = from_column != kNoIndex ? load_element(args.a, from_row, from_column) : 0;
  const bool has_b = args.b.data != nullptr &&
                     (!args.needs_features || load(&token_info(step, row)->has_features) != 0);
  const float b = has_b ? load_element(args.b, row, column) : 0;
  Floats4 y[] = {{a, a, a, a}};
  apply_elementwise(args, y, has_b, {{b, b, b, b}});
  store_element(args.out, row, column, y[0][0]);
}

// A thread has one column of a few rows, and sums as the CPU does.
ISOLINE_DEVICE void multiply_heads(const HeadLinearArgs& args) {
  const uint32_t first = block_x() * kHeadLinearRows;
  const uint32_t column = block_y() * kElementwiseThreads + thread_index();
  const uint32_t rows = load(&args.rows->count);
  if (first >= rows || column >= args.width) return;
  const uint32_t head = column / args.output_size;
  const uint32_t own = column % args.output_size;
  const auto input = [&](uint32_t i, uint32_t k) {
    return load(floats_of(args.x, smaller(first + i, rows - 1)) + head * args.head_size + k);
  };
  float sums[kHeadLinearRows] = {};
  const uint32_t odd_first = args.weights.type == DType::kBf16 ? 1 : 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t turn = 0; turn < args.multiplied && own >= args.copied; ++turn) {
    const uint32_t k = turn ^ odd_first;
    const float weight = load_element(args.weights, head * args.multiplied + k, own - args.copied);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kHeadLinearRows; ++i) {
      sums[i] = fmaf(input(i, args.first_multiplied + k), weight, sums[i]);
    }
  }
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kHeadLinearRows; ++i) {
    if (first + i >= rows) break;
    store_element(args.out, first + i, column,
                  own < args.copied ? input(i, args.first_copied + own) : sums[i]);
  }
}

// An embedding's ranks send all rows, of which each is taken from the rank that has its token.
ISOLINE_DEVICE void gather_shares(const GatherArgs& args) {
  const uint32_t row = block_x();
  const uint32_t column = block_y() * kElementwiseThreads + thread_index();
  const size_t rows = load(&args.rows->count);
  if (row >= rows || column >= args.width) return;
  const uint32_t wanted =
      args.by_token ? load(&token_info(args.step, row)->token) : column % args.period;
  Share share = load(args.shares);
  for (uint32_t i = 1; wanted - share.first >= share.count; ++i) share = load(args.shares + i);
  const size_t sent = args.by_token ? args.width : args.width / args.period * share.count;
  const std::byte* from =
      args.messages + (rows * share.columns_before + row * sent) * size_of(args.type);
  const uint32_t place =
      args.by_token ? column : column / args.period * share.count + wanted - share.first;
  store_element(args.out, row, column, load_element(from, args.type, place));
}

// The sum of x^i / (kFirst + 2 i)!, up to 15!.
template <int kFirst>
ISOLINE_DEVICE double taylor(double x, double inverse_factorial = 1) {
  if constexpr (kFirst > 15) {
    return 0;
  } else {
    const double later = taylor<kFirst + 2>(x, inverse_factorial / (kFirst + 1) / (kFirst + 2));
    return later * x + inverse_factorial;
  }
}

// As portable::sincos does it.
ISOLINE_DEVICE void rotary_angles(const AnglesArgs& args) {
  const uint32_t row = block_x();
  if (row >= load(&args.step->tokens.count)) return;
  float* out = args.out + size_t{row} * 2 * args.count;
  for (uint32_t j = thread_index(); j < args.count; j += thread_count()) {
    const uint32_t position = load(&token_info(args.step, row)->coordinates[load(args.axes + j)]);
    const double angle = static_cast<float>(position) * load(args.frequencies + j);
    const double quarters = floor(angle * (2 / 3.141592653589793) + 0.5);
    const double rest = (angle - quarters * 0x1.921FB5p0) - quarters * 0x1.110B4611A6263p-26;
    const auto sin = static_cast<float>(rest * taylor<1>(-rest * rest));
    const auto cos = static_cast<float>(taylor<0>(-rest * rest));
    const auto quarter = static_cast<uint32_t>(static_cast<int64_t>(quarters) & 3);
    const float sign = quarter < 2 ? args.amplitude : -args.amplitude;
    store(out + j, (quarter % 2 == 0 ? cos : -sin) * sign);
    store(out + args.count + j, (quarter % 2 == 0 ? sin : cos) * sign);
  }
}

}  // namespace isoline::backends::cuda::kernels
