#pragma once

#include "backends/cuda/kernels/numbers.h"

// RMS and layer norms, with the CPU's bits.
namespace isoline::backends::cuda::kernels {

// One warp goes on with a sum in the CPU's order, over terms that all threads have left in shared
// memory. Its chain of additions is most of a norm's time.
class OrderedSum {
 public:
  ISOLINE_DEVICE static uint32_t term_at(uint32_t i) { return 16 + 4 * i; }

  // The whole block calls it, and gets the sum so far.
  ISOLINE_DEVICE float add(uint32_t count) {
    const uint32_t padded = ceil_div(count, kNormBatchTerms) * kNormBatchTerms;
    for (uint32_t i = count + thread_index(); i < padded; i += thread_count()) {
      store_shared(term_at(i), 0.0F);
    }
    barrier();
    if (warp_index() == 0) {
      ISOLINE_NO_UNROLL
      for (uint32_t first = 0; first < count; first += kNormBatchTerms) {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < kNormBatchTerms; i += kSumLanes) {
          sum_ += load_shared<float>(term_at(first + i + lane_index() % kSumLanes));
        }
      }
      const float total = sum_of_lanes(kSumLanes, sum_);
      if (lane_index() == 0) store_shared(0, total);
    }
    barrier();
    return load_shared<float>(0);
  }

 private:
  float sum_ = 0;
};

template <typename Term>
ISOLINE_DEVICE float ordered_sum(uint32_t count, Term term) {
  OrderedSum sum;
  float total = 0;
  for (uint32_t first = 0; first < count; first += kMostNormTerms) {
    const uint32_t terms = smaller(+kMostNormTerms, count - first);
    ISOLINE_UNROLL_BY_4
    for (uint32_t i = thread_index(); i < terms; i += thread_count()) {
      store_shared(OrderedSum::term_at(i), term(first + i));
    }
    total = sum.add(terms);
  }
  return total;
}

// The same sum, by half a warp alone.
template <typename Term>
ISOLINE_DEVICE float ordered_sum_of_lanes(uint32_t count, Term term) {
  float sum = 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t i = lane_index() % kSumLanes; i < count; i += kSumLanes) sum += term(i);
  return sum_of_lanes(kSumLanes, sum);
}

// Those of this block's row, which its adapter may replace.
struct NormWeights {
  ISOLINE_DEVICE explicit NormWeights(const NormArgs& args) {
    const Delta* adapter = adapter_of(args.rows, block_x());
    gains = gains_for(adapter, args.node, args.gains);
    biases = gains != args.gains ? load(&adapter[args.node].bias) : args.biases;
  }

  const float* gains;
  const float* biases;
};

// The whole warp must take part, so a half whose span is past the end only sums the last one.
template <bool kIsShort>
ISOLINE_DEVICE void normalize_span(const NormArgs& args, const NormWeights& weights,
                                   uint32_t span) {
  const auto sum = [&](auto term) {
    return kIsShort ? ordered_sum_of_lanes(args.size, term) : ordered_sum(args.size, term);
  };
  const uint32_t row = block_x();
  const uint32_t first = smaller(span, args.spans - 1) * args.size;
  const float* x = floats_of(args.x, row) + first;
  const auto count = static_cast<float>(args.size);
  float mean = 0;
  if (args.biases != nullptr) mean = sum([&](uint32_t i) { return load(x + i); }) / count;
  const float squares = sum([&](uint32_t i) {
    const float centred = load(x + i) - mean;
    return centred * centred;
  });
  const float scale = 1 / sqrtf(squares / count + args.epsilon);
  if (span >= args.spans) return;
  const uint32_t threads = kIsShort ? kSumLanes : thread_count();
  ISOLINE_UNROLL_BY_4
  for (uint32_t i = thread_index() % threads; i < args.size; i += threads) {
    const float y = (load(x + i) - mean) * scale;
    const float gain = load(weights.gains + i);
    store_element(args.out, row, first + i,
                  args.biases != nullptr ? fmaf(y, gain, load(weights.biases + i)) : y * gain);
  }
}

// Any norm at all. Most take the faster way of fused_rows.h.
ISOLINE_DEVICE void normalize(const NormArgs& args) {
  if (block_x() >= load(&args.rows->count)) return;
  const NormWeights weights(args);
  if (!has_short_spans(args)) return normalize_span<false>(args, weights, block_y());
  normalize_span<true>(args, weights, (block_y() * thread_count() + thread_index()) / kSumLanes);
}

}  // namespace isoline::backends::cuda::kernels
