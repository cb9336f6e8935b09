#pragma once

#include "backends/cpu/kernels/quant_gemm.h"
#include "backends/cpu/kernels/quantize_activations.h"
#include "backends/cpu/kernels/super_blocks.h"

// The kernels of attention over an int8 cache.
namespace isoline::backends::cpu::ISOLINE_ISA {

using RunDot = Dot<Code::kUint8>;

// Replaces a run by what is to be rounded, and returns its sizes.
template <RunKind kKind>
[[gnu::always_inline]] inline Words prepare_run(float* run, const float* factors) {
  Floats x[kRunVectors];
  each<kRunVectors>([&](size_t v) { x[v] = load(run + v * kLanes); });
  if constexpr (kKind == RunKind::kWeights) {
    // The factor of a hidden key may be stale, and so a NaN.
    each<kRunVectors>(
        [&](size_t v) { x[v] = x[v] == Floats{} ? Floats{} : x[v] * load(factors + v * kLanes); });
  } else {
    rotate_run(x);
  }
  Words sizes{};
  each<kRunVectors>([&](size_t v) {
    // No weight is negative, so a pair's sum is its largest size.
    const Words own = kKind == RunKind::kWeights ? bits_of(x[v] + swap_lanes<1>(x[v]))
                                                 : sizes_of < kKind == RunKind::kQueries > (x[v]);
    sizes = v == 0 ? own : kLarger(sizes, own);
    store(x[v], run + v * kLanes);
  });
  return sizes;
}

// All the steps come first, so that no row's codes wait for its own.
template <RunKind kKind>
[[gnu::flatten]] void quantize_runs_as(const QuantizeRunsArgs& args) {
  const QuantizeRunsArgs job = args;  // A copy, which the stores below cannot alias.
  const size_t runs = kKind == RunKind::kWeights ? 1 : job.runs;
  // Combines use(row, run) over each row, into a lane of what write(first row, lanes) gets.
  const auto reduce_rows = [&](const auto& use, const auto& combine, const auto& write) {
    for (size_t first = 0; first < job.rows; first += kBlocksTogether) {
      Words lanes[kBlocksTogether];
      each<kBlocksTogether>([&](size_t r) {
        lanes[r] = first + r < job.rows ? use(first + r, 0) : Words{};
        for (size_t run = 1; run < runs && first + r < job.rows; ++run)
          lanes[r] = combine(lanes[r], use(first + r, run));
      });
      write(first, across_each(lanes, combine));
    }
  };
  const auto each_row = [&](size_t first, const auto& use) {
    each<kBlocksTogether>([&](size_t r) {
      if (first + r < job.rows) use(job.out[first + r], r);
    });
  };
  const auto inputs = [&](size_t row, size_t run) {
    return job.x + row * job.x_stride + run * kRunLength;
  };

  reduce_rows(
      [&](size_t row, size_t run) { return prepare_run<kKind>(inputs(row, run), job.factors); },
      kLarger,
      [&](size_t first, Words largest) {
        const InputSteps steps(largest);
        const Floats scales = steps.scales();
        each_row(first, [&](ActivationRun& out, size_t r) {
          out.scale = scales[r];
          out.start = bits_of(steps.inverses)[r];  // Until the codes are known.
        });
      });
  reduce_rows(
      [&](size_t row, size_t run) {
        const Floats inverse = floats_of(splat_word(&job.out[row].start));
        int8_t* codes = job.out[run * job.out_stride + row].codes;
        Words sum{};
        each<kRunVectors>([&](size_t v) {
          sum += write_codes(load(inputs(row, run) + v * kLanes) * inverse, codes + v * kLanes);
        });
        return sum;
      },
      kPlus,
      [&](size_t first, Words sums) {
        const Words starts = sums * (0 - static_cast<uint32_t>(RunDot::kZero));
        each_row(first, [&](ActivationRun& out, size_t r) { out.start = starts[r]; });
      });
}

inline void quantize_runs(const QuantizeRunsArgs& args) {
  switch (args.kind) {
    case RunKind::kQueries: return quantize_runs_as<RunKind::kQueries>(args);
    case RunKind::kCached: return quantize_runs_as<RunKind::kCached>(args);
    case RunKind::kWeights: return quantize_runs_as<RunKind::kWeights>(args);
  }
}

[[gnu::flatten]] inline void unrotate(float* values, size_t runs) {
  for (; runs > 0; --runs, values += kRunLength) {
    Floats x[kRunVectors];
    each<kRunVectors>([&](size_t v) { x[v] = load(values + v * kLanes); });
    apply_butterflies(x);
    apply_gains(x);
    each<kRunVectors>([&](size_t v) { store(x[v], values + v * kLanes); });
  }
}

template <size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void multiply_run_tile(const RunGemmArgs& p, size_t row,
                                                     size_t channel, SpreadPrefetcher& prefetcher) {
  const ActivationRun* x = p.x + row;
  Words dots[kRows][kVectors];
  each_in_tile<kRows, kVectors>([&](size_t r, size_t v) { dots[r][v] = splat_word(&x[r].start); });
  reorder(dots);
  const std::byte* w = p.panel + channel * kStepLength;
  for (size_t run = 0; run < p.runs; ++run, w += kRunLength * kPanelWidth) {
#pragma GCC unroll 1
    for (size_t step = 0; step < kRunLength / kStepLength; step += 2) {
      prefetcher.keep_up();
      take_steps<RunDot, 2>(w, x + run * p.rows, step, dots);
    }
  }
  reorder(dots);

  const auto write = [&](const auto& result) __attribute__((always_inline)) {
    float* sums = p.sums + row * p.sums_stride + channel;
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r, sums += p.sums_stride) {
      asm volatile("" : "+r"(sums));  // As in compute_tile.
      const Floats scale = splat(x[r].scale);
      each<kVectors>([&](size_t v) __attribute__((always_inline)) {
        store(result(to_floats(dots[r][v]), scale, v, sums + v * kLanes), sums + v * kLanes);
      });
    }
  };
  if (p.scales != nullptr) {
    write([&](Floats dot, Floats scale, size_t v, const float* /*sum*/) {
      return dot * scale * load(p.scales + channel + v * kLanes);
    });
  } else if (p.accumulate) {
    write([](Floats dot, Floats scale, size_t /*v*/, const float* sum) {
      return fma(dot, scale, load(sum));
    });
  } else {
    write([](Floats dot, Floats scale, size_t /*v*/, const float* /*sum*/) { return dot * scale; });
  }
}

// For `count` tiles' worth of rows, from `first` on.
template <size_t kRows>
[[gnu::noinline, gnu::flatten]] void multiply_run_tiles(const RunGemmArgs& args, size_t first,
                                                        size_t count,
                                                        SpreadPrefetcher& shared_prefetcher) {
  constexpr size_t kVectors = tile_vectors(kRows, RunDot::kTileSums);
  const RunGemmArgs p = args;  // Copies, which the stores below cannot alias.
  SpreadPrefetcher prefetcher = shared_prefetcher;
  for (size_t row = first; row < first + count * kRows; row += kRows) {
#pragma GCC unroll 1
    for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
      multiply_run_tile<kRows, kVectors>(p, row, channel, prefetcher);
    }
  }
  shared_prefetcher = prefetcher;
}

inline void multiply_runs(const RunGemmArgs& args) {
  constexpr size_t kMostRows = kMaxTileRows * RunDot::kTileSums / kAccumulators;
  const size_t whole = args.rows / kMostRows;
  const size_t rest = args.rows % kMostRows;
  const auto across = [](size_t rows) {
    return rows == 0 ? 0 : kPanelWidth / kLanes / tile_vectors(rows, RunDot::kTileSums);
  };
  const size_t depth = args.runs * kRunLength;
  SpreadPrefetcher prefetcher(
      args.prefetch_next, depth * kPanelWidth,
      (whole * across(kMostRows) + across(rest)) * depth / (2 * kStepLength));
  if (whole > 0) multiply_run_tiles<kMostRows>(args, 0, whole, prefetcher);
  with_rows<kMostRows - 1>(rest, [&]<size_t kRows>() {
    multiply_run_tiles<kRows>(args, whole * kMostRows, 1, prefetcher);
  });
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
