#pragma once

#include "backends/cuda/kernels/fused_rows_args.h"
#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/norm.h"
#include "backends/cuda/kernels/quantized_rows.h"

// One block takes its row through several ops, with a barrier where a launch would be.
namespace isoline::backends::cuda::kernels {

// Its inputs are floats, so that a thread can ask for several before it waits for any.
ISOLINE_DEVICE void run_on_row(const ElementwiseArgs& args) {
  constexpr uint32_t kBatch = 4;
  const uint32_t row = block_x();
  const bool has_b = args.b.data != nullptr;
  ISOLINE_NO_UNROLL
  for (uint32_t first = thread_index(); first < args.width; first += kBatch * thread_count()) {
    Floats2 inputs[kBatch];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t column = smaller(first + i * thread_count(), args.width - 1);
      const uint32_t from = args.columns != nullptr ? load(args.columns + column) : column;
      inputs[i] = {load(floats_of(args.a, row) + from),
                   has_b ? load(floats_of(args.b, row) + column) : 0};
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t column = first + i * thread_count();
      if (column >= args.width) break;
      store_element(args.out, row, column, elementwise_of(args, inputs[i][0], has_b, inputs[i][1]));
    }
  }
}

ISOLINE_DEVICE void run_on_row(const NormArgs& args) {
  normalize_part(args, NormWeights(args), 0, 1);
}

ISOLINE_DEVICE void run_on_row(const QuantizeArgs& args) {
  const uint32_t places = args.layout.records * record_places(args.layout.kind);
  ISOLINE_NO_UNROLL
  for (uint32_t i = 4 * thread_index(); i < args.picks.top_k * places; i += 4 * thread_count()) {
    quantize_places(args, block_x() * args.picks.top_k + i / places, i % places);
  }
}

ISOLINE_DEVICE void run_on_row(const RouterArgs& args) {
  if (warp_index() == 0) route(args);
}

ISOLINE_DEVICE void run_on_row(const CombineArgs& args) {
  ISOLINE_NO_UNROLL
  for (uint32_t column = 4 * thread_index(); column < args.width; column += 4 * thread_count()) {
    combine_columns(args, column);
  }
}

template <typename... Args>
ISOLINE_DEVICE void run_on_row(const std::variant<Args...>& op) {
  const auto run = [](const auto* args) {
    if (args != nullptr) run_on_row(*args);
  };
  (run(std::get_if<Args>(&op)), ...);
}

ISOLINE_DEVICE void run_fused_rows(const FusedRowsArgs& args) {
  const bool has_row = block_x() < load(&args.rows->count);
  wait_for_earlier_kernels();
  if (has_row) {
    ISOLINE_NO_UNROLL
    for (uint32_t i = 0; i < args.count; ++i) {
      run_on_row(args.ops[i]);
      barrier();
    }
  }
  if (args.sort.experts == 0) return;
  if (grid_x() == 1 || is_last_block(args.finished_blocks, grid_x())) sort_picks(args.sort);
}

}  // namespace isoline::backends::cuda::kernels
