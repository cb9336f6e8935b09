#pragma once

#include "backends/cuda/kernels/fused_rows_args.h"
#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/norm.h"
#include "backends/cuda/kernels/quantize.h"
#include "backends/cuda/kernels/rows.h"

// Several row ops in one launch, with the CPU's bits.
namespace isoline::backends::cuda::kernels {

// A thread takes the same eight columns through every op, so the ops need no barrier between them,
// and each finds the last one's result in registers. A quad may reach into a row's padding.
class FusedRow {
 public:
  // This reads nothing that kernels write.
  ISOLINE_DEVICE explicit FusedRow(const FusedRowsArgs& args) {
    if (!args.norm) return;
    const NormArgs& norm = *args.norm;
    const float* gains = NormWeights(norm).gains;
    for_each_quad(norm.size * norm.spans, [&](uint32_t i, uint32_t column) {
      spans_[i] = norm.spans > 1 ? column / norm.size : 0;
      gains_[i] = load_as<Floats4>(gains + (column - spans_[i] * norm.size));
    });
  }

  ISOLINE_DEVICE void run(const ElementwiseArgs& args) {
    QuadPair a = {};
    QuadPair b = {};
    if (args.b.data != nullptr) read(args.b, args.width, b);
    if (args.columns == nullptr) {
      read(args.a, args.width, a);
    } else {
      for_each_quad(args.width, [&](uint32_t i, uint32_t column) {
        const auto columns = load_as<Words4>(args.columns + column);
        ISOLINE_UNROLL
        for (uint32_t e = 0; e < 4; ++e) a[i][e] = load(floats_of(args.a, block_x()) + columns[e]);
      });
    }
    apply_elementwise(args, a, args.b.data != nullptr, b);
    write(args.out, args.width, a);
  }

  // A row's slots are in the order of the experts' numbers.
  ISOLINE_DEVICE void run(const CombineArgs& args) {
    const uint32_t top_k = args.picks.top_k;
    const float* shares = floats_of(args.picks.routes, block_x()) + top_k;
    QuadPair totals = {};
    constexpr uint32_t kBatch = 4;  // Asked for together, to hide their latency.
    const uint32_t last_quad = (args.width - 1) / 4 * 4;
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < top_k; first += kBatch) {
      float own[kBatch];
      QuadPair sums[kBatch];
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kBatch; ++i) {
        const uint32_t slot = smaller(first + i / 2, top_k - 1);
        const float* row = floats_of(args.sums, block_x() * top_k + slot);
        own[i / 2] = load(shares + slot);
        sums[i / 2][i % 2] = load_as<Floats4>(row + smaller(first_column_of(i % 2), last_quad));
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 8 * kBatch; ++i) {
        float& total = totals[i % 8 / 4][i % 4];
        if (first + i / 8 < top_k) total = fmaf(sums[i / 8][i % 8 / 4][i % 4], own[i / 8], total);
      }
    }
    if (args.residual.data != nullptr) {
      QuadPair residual;
      read(args.residual, args.width, residual);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2; ++i) totals[i] = plus(totals[i], residual[i]);
    }
    write(args.out, args.width, totals);
  }

  ISOLINE_DEVICE void run(const NormArgs& args) {
    if (block_y() > 0) return;
    const uint32_t width = args.size * args.spans;
    QuadPair x;
    read({args.x.data, args.x.stride}, width, x);
    const auto scale_of = [&](float squares) {
      return 1 / sqrtf(squares / static_cast<float>(args.size) + args.epsilon);
    };
    Floats2 scales;
    const auto share_squares = [&] {
      for_each_quad(width, [&](uint32_t i, uint32_t column) {
        store_shared(OrderedSum::term_at(column), times(x[i], x[i]));
      });
    };
    if (args.spans == 1 && !args.sums_in_order) {
      scales[0] = scales[1] = scale_of(sum_squares_in_a_tree(x, width));
    } else if (args.spans == 1) {
      share_squares();
      scales[0] = scales[1] = scale_of(OrderedSum().add(args.size));
    } else {
      share_squares();
      // Half a warp sums a span, and leaves its scale after the terms.
      barrier();
      ISOLINE_NO_UNROLL
      for (uint32_t first = 0; first < args.spans; first += thread_count() / kSumLanes) {
        const uint32_t span = first + thread_index() / kSumLanes;
        const uint32_t terms = OrderedSum::term_at(smaller(span, args.spans - 1) * args.size);
        const float scale = scale_of(ordered_sum_of_lanes(
            args.size, [&](uint32_t i) { return load_shared<float>(terms + 4 * i); }));
        if (span < args.spans && thread_index() % kSumLanes == 0) {
          store_shared(OrderedSum::term_at(width + span), scale);
        }
      }
      barrier();
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2; ++i) {
        scales[i] = load_shared<float>(OrderedSum::term_at(width + spans_[i]));
      }
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      x[i] = times(times(x[i], {scales[i], scales[i], scales[i], scales[i]}), gains_[i]);
    }
    write(args.out, width, x);
  }

  ISOLINE_DEVICE void run(const QuantizeArgs& args, const ColumnFactors& factors) {
    QuadPair x;
    read(args.x, args.places, x);
    factors.apply(x);
    quantize_quads(args, block_x(), x);
  }

 private:
  template <typename Use>
  ISOLINE_DEVICE static void for_each_quad(uint32_t width, Use use) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      if (first_column_of(i) < width) use(i, first_column_of(i));
    }
  }

  // The order depends on the width alone, however many warps the block has.
  ISOLINE_DEVICE static float sum_squares_in_a_tree(const QuadPair& x, uint32_t width) {
    const Floats4 own = plus(times(x[0], x[0]), times(x[1], x[1]));
    const float sum = sum_of_lanes(kWarpSize, (own[0] + own[1]) + (own[2] + own[3]));
    if (lane_index() == 0) store_shared(4 * warp_index(), sum);
    barrier();
    const bool has_columns = lane_index() * kWarpColumns < width;
    return sum_of_lanes(kWarpSize, has_columns ? load_shared<float>(4 * lane_index()) : 0);
  }

  ISOLINE_DEVICE void read(const Rows& rows, uint32_t width, QuadPair& x) const {
    if (rows.data != held_rows_) return load_quads(rows, block_x(), width, x);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) x[i] = first_column_of(i) < width ? held_[i] : Floats4{};
  }

  ISOLINE_DEVICE void write(const Rows& rows, uint32_t width, const QuadPair& y) {
    held_rows_ = rows.data;
    with_constant_type(rows, [&](const Rows& out) {
      for_each_quad(width, [&](uint32_t i, uint32_t column) {
        store_elements(out, block_x(), column, y[i]);
      });
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 8; ++i) {
        held_[i / 4][i % 4] =
            rounded(out.rounds_to_bf16 ? DType::kBf16 : out.type, y[i / 4][i % 4]);
      }
    });
  }

  QuadPair gains_ = {};
  Words2 spans_{};
  const std::byte* held_rows_ = nullptr;
  QuadPair held_ = {};
};

// A dense model needs only a norm, and perhaps quantizing. Kernels for those alone are shorter, and
// more of their blocks fit an SM.
template <bool kHasAll, bool kMayQuantize>
ISOLINE_DEVICE void run_fused_rows(const FusedRowsArgs& args) {
  let_next_kernel_start();
  const bool has_row = block_x() < load(&args.rows->count);
  if (kHasAll && (args.route || args.sort) && block_y() + 1 == grid_y()) {
    wait_for_earlier_kernels();
    if (args.route && warp_index() == 0) route(*args.route);
    if (!args.sort) return;
    barrier();
    if (!args.route ? block_x() == 0
                    : grid_x() == 1 || is_last_block(args.finished_blocks, grid_x())) {
      sort_picks(*args.sort);
    }
    return;
  }
  if (!has_row) return wait_for_earlier_kernels();
  const bool quantizes = kMayQuantize && args.quantize;
  FusedRow row(args);
  const auto load_factors = [&](bool wanted) {
    return wanted ? ColumnFactors(args.quantize->bank.first.column_factors, args.quantize->places)
                  : ColumnFactors(nullptr, 0);
  };
  // With all the ops, there are no registers to keep them in.
  const ColumnFactors factors = load_factors(quantizes && !kHasAll);
  wait_for_earlier_kernels();
  ISOLINE_NO_UNROLL
  for (uint32_t i = kHasAll ? 0 : 1; i < (kHasAll ? 3 : 2); ++i) {
    if (kHasAll && args.elementwise[i]) row.run(*args.elementwise[i]);
    if (kHasAll && i == 0 && args.combine) row.run(*args.combine);
    if (!kHasAll || (i == 1 && args.norm)) row.run(*args.norm);
  }
  if (quantizes) row.run(*args.quantize, kHasAll ? load_factors(true) : factors);
}

}  // namespace isoline::backends::cuda::kernels
