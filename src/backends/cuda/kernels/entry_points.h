#pragma once

// Every kernel, by the name that the host asks the driver for. ISOLINE_SIMT names the header that
// defines ISOLINE_KERNEL; see cmake/cuda.cmake.

#include "backends/cuda/kernels/attention_decode.h"
#include "backends/cuda/kernels/attention_fma.h"
#include "backends/cuda/kernels/attention_wgmma.h"
#include "backends/cuda/kernels/embedding.h"
#include "backends/cuda/kernels/fused_rows.h"
#include "backends/cuda/kernels/gemm_fma.h"
#include "backends/cuda/kernels/gemm_sliced.h"
#include "backends/cuda/kernels/gemm_wgmma.h"
#include "backends/cuda/kernels/gemm_wgmma_quantized.h"
#include "backends/cuda/kernels/lora.h"
#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/probes.h"
#include "backends/cuda/kernels/recurrence.h"
#include "backends/cuda/kernels/sample.h"

namespace isoline::backends::cuda::kernels {

template <GemmFamily kFamily, uint32_t kVariant>
ISOLINE_DEVICE void gemm(const GemmArgs& args) {
  using std::conditional_t;
  constexpr GemmTile kTile = tile_of(kFamily, kVariant);
  using Pipeline =
      conditional_t<kTile.is_sliced(), SlicedPipeline<kFamily, kVariant>,
                    conditional_t<kTile.is_for_decoding(), DecodePipeline<kFamily, kVariant>,
                                  GemmPipeline<kFamily, kVariant>>>;
  using TensorCoreWarp = conditional_t<kFamily.blocks_per_scale == 1, MmaWarp<kFamily, Pipeline>,
                                       SuperBlockWarp<kFamily, Pipeline>>;
  using SlicedWarp = conditional_t<takes_integers(kFamily.kind), SlicedIntegerWarp<TensorCoreWarp>,
                                   SlicedFloatWarp<kFamily, Pipeline>>;
  using Warp = conditional_t<kFamily.math == Math::kFma, FmaWarp<kFamily, kVariant>,
                             conditional_t<kTile.is_sliced(), SlicedWarp, TensorCoreWarp>>;
  const auto multiply = [&](const auto& locate) {
    const auto task = locate();
    Pipeline(args, task).template run<Warp>();
    barrier();
    // The largest tile has no registers to hold its task through the pipeline.
    constexpr bool kIsLarge = Pipeline::kChannels * Pipeline::kTokens > 8192;
    finish_tile<Pipeline::kTokens, Pipeline::kThreads>(args, kIsLarge ? locate() : task, 0, 0);
    if (args.sorted.spans != nullptr) barrier();  // Another tile may follow.
  };
  for_each_tile<Pipeline::kChannels, Pipeline::kTokens>(args, block_x(), block_y(), multiply);
  wait_for_earlier_kernels();
}

template <GemmFamily kFamily, uint32_t kVariant>
ISOLINE_DEVICE void gemm_by_wgmma(const RingArgs& args) {
  std::conditional_t<is_quantized(kFamily.kind), QuantizedWgmmaGemm<kFamily, kVariant>,
                     PlainWgmmaGemm<kFamily, kVariant>>(args)
      .run();
}

// This bounds a kernel's registers. On Hopper, FP8's sliced tile would take so many that no other
// kernel could start beside it.
constexpr uint32_t most_threads_of([[maybe_unused]] GemmFamily family, GemmTile tile) {
  ISOLINE_ON_HOPPER(const bool is_fp8 = family == GemmFamily{WeightKind::kE4m3, Math::kMmaBf16};
                    if (is_fp8 && tile.is_sliced()) return 512;)
  return tile.most_threads();
}

// A kernel that does nothing until the earlier ones have ended.
#define ISOLINE_IN_TURN(name, Args, most_threads, ...) \
  ISOLINE_KERNEL(name, Args, most_threads, wait_for_earlier_kernels(); __VA_ARGS__)

// One that is so short that the next should start at once.
#define ISOLINE_BRIEF(name, Args, most_threads, ...)                                            \
  ISOLINE_KERNEL(name, Args, most_threads, let_next_kernel_start(); wait_for_earlier_kernels(); \
                 __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `body` names a template.
#define ISOLINE_TILE(name, variant, Args, body)                                   \
  ISOLINE_KERNEL(gemm_##name##_##variant, Args,                                   \
                 most_threads_of(name##_family, tile_of(name##_family, variant)), \
                 body<name##_family, variant>)
// NOLINTEND(bugprone-macro-parentheses)
#define ISOLINE_GEMM(name, variant) ISOLINE_TILE(name, variant, GemmArgs, gemm)
#define ISOLINE_HOPPER_GEMM(name, variant) \
  ISOLINE_ON_HOPPER(ISOLINE_TILE(name, variant, RingArgs, gemm_by_wgmma))
#define ISOLINE_GEMMS_2(name) ISOLINE_GEMM(name, 0) ISOLINE_GEMM(name, 1)
#define ISOLINE_GEMMS_3(name) ISOLINE_GEMMS_2(name) ISOLINE_GEMM(name, 2)
#define ISOLINE_GEMMS_5(name) \
  ISOLINE_GEMMS_3(name) ISOLINE_HOPPER_GEMM(name, 3) ISOLINE_HOPPER_GEMM(name, 4)
#define ISOLINE_GEMMS_9(name)  \
  ISOLINE_GEMMS_3(name)        \
  ISOLINE_GEMM(name, 3)        \
  ISOLINE_GEMM(name, 4)        \
  ISOLINE_HOPPER_GEMM(name, 5) \
  ISOLINE_HOPPER_GEMM(name, 6) \
  ISOLINE_HOPPER_GEMM(name, 7) \
  ISOLINE_HOPPER_GEMM(name, 8)
#define ISOLINE_GEMM_FAMILY(name, tiles, kind, math, zero, blocks)                             \
  inline constexpr GemmFamily name##_family{WeightKind::kind, Math::math, Zero::zero, blocks}; \
  static_assert(tile_count(name##_family, true) == (tiles));                                   \
  ISOLINE_GEMMS_##tiles(name)
#define ISOLINE_ATTENTION(name, type, size)                                             \
  ISOLINE_KERNEL(attention_decode_##name##_##size, AttentionArgs, kMmaAttentionThreads, \
                 attend_in_decode<DType::type, size>)                                   \
  ISOLINE_IN_TURN(attention_##name##_##size, AttentionArgs, kMmaAttentionThreads,       \
                  attend_in_prefill<DType::type, size>)                                 \
  ISOLINE_ON_HOPPER(ISOLINE_IN_TURN(attention_wgmma_##name##_##size, AttentionArgs,     \
                                    kWgmmaAttentionThreads, attend_by_wgmma<DType::type, size>))

// clang-format off
ISOLINE_GEMM_FAMILIES(ISOLINE_GEMM_FAMILY)
ISOLINE_ATTENTION(bfloat16, kBf16, 64)
ISOLINE_ATTENTION(bfloat16, kBf16, 128)
ISOLINE_ATTENTION(bfloat16, kBf16, 256)
ISOLINE_ATTENTION(float16, kF16, 64)
ISOLINE_ATTENTION(float16, kF16, 128)
ISOLINE_ATTENTION(float16, kF16, 256)
ISOLINE_IN_TURN(attention_fma, AttentionArgs, kFmaAttentionThreads, attend_by_fma)
ISOLINE_KERNEL(heads_any, HeadsArgs, kHeadsPerBlock * kSumLanes, prepare_heads<0>)
ISOLINE_KERNEL(heads_64, HeadsArgs, kHeadsPerBlock * kSumLanes, prepare_heads<64>)
ISOLINE_KERNEL(heads_128, HeadsArgs, kHeadsPerBlock * kSumLanes, prepare_heads<128>)
ISOLINE_KERNEL(heads_256, HeadsArgs, kHeadsPerBlock * kSumLanes, prepare_heads<256>)
ISOLINE_BRIEF(angles, AnglesArgs, 64, rotary_angles)
ISOLINE_IN_TURN(row_norm, NormArgs, kNormThreads, normalize)
ISOLINE_KERNEL(fused_norm, FusedRowsArgs, kFusedRowsThreads, run_fused_rows<false, false>)
ISOLINE_KERNEL(fused_norm_quantize, FusedRowsArgs, kFusedRowsThreads, run_fused_rows<false, true>)
ISOLINE_KERNEL(fused_rows, FusedRowsArgs, kFusedRowsThreads, run_fused_rows<true, true>)
ISOLINE_BRIEF(row_elementwise, ElementwiseArgs, kElementwiseThreads, elementwise)
ISOLINE_IN_TURN(head_linear, HeadLinearArgs, kElementwiseThreads, multiply_heads)
ISOLINE_BRIEF(embedding, EmbeddingArgs, kElementwiseThreads, embed)
ISOLINE_KERNEL(quantize, QuantizeArgs, kQuantizeThreads, quantize_activations)
ISOLINE_IN_TURN(gather, GatherArgs, kElementwiseThreads, gather_shares)
ISOLINE_IN_TURN(moe_route, RouterArgs, kWarpSize, route)
ISOLINE_IN_TURN(moe_sort, SortArgs, 1024, sort_picks)
ISOLINE_KERNEL(lora_shrink_2, LoraArgs, kLoraShrinkThreads, shrink<kFewLoraRows>)
ISOLINE_KERNEL(lora_shrink_8, LoraArgs, kLoraShrinkThreads, shrink<kLoraRows>)
ISOLINE_KERNEL(lora_expand_2, LoraArgs, kLoraThreads, expand<kFewLoraRows>)
ISOLINE_KERNEL(lora_expand_8, LoraArgs, kLoraThreads, expand<kLoraRows>)
ISOLINE_IN_TURN(convolution, ConvolutionArgs, kStateThreads, convolve)
ISOLINE_KERNEL(gated_delta_32, GatedDeltaArgs, kStateThreads, gated_delta<32>)
ISOLINE_KERNEL(gated_delta_128, GatedDeltaArgs, kStateThreads, gated_delta<128>)
ISOLINE_IN_TURN(sample, SampleArgs, 1024, sample_row)
ISOLINE_IN_TURN(probe_mma, MmaProbeArgs, kWarpSize, multiply_fragments)
ISOLINE_IN_TURN(probe_bandwidth, RateProbeArgs, kRateProbeThreads, read_memory)
ISOLINE_IN_TURN(probe_mma_rate, RateProbeArgs, kRateProbeThreads, multiply_in_registers)
ISOLINE_ON_HOPPER(
  ISOLINE_IN_TURN(probe_wgmma_bfloat16, MmaProbeArgs, kWarpgroupSize,
                  multiply_fragments_by_wgmma<DType::kBf16>)
  ISOLINE_IN_TURN(probe_wgmma_float16, MmaProbeArgs, kWarpgroupSize,
                  multiply_fragments_by_wgmma<DType::kF16>)
  ISOLINE_IN_TURN(probe_wgmma_rate, RateProbeArgs, kRateProbeThreads, repeat_wgmma))
// clang-format on

}  // namespace isoline::backends::cuda::kernels
