#pragma once

// Every kernel, by the name that the host asks the driver for. ISOLINE_SIMT names the header that
// defines ISOLINE_KERNEL; see cmake/cuda.cmake.

#include "backends/cuda/kernels/attention_fma.h"
#include "backends/cuda/kernels/attention_mma.h"
#include "backends/cuda/kernels/gemm_fma.h"
#include "backends/cuda/kernels/gemm_mma.h"
#include "backends/cuda/kernels/probes.h"
#include "backends/cuda/kernels/quantized_rows.h"
#include "backends/cuda/kernels/sample.h"

namespace isoline::backends::cuda::kernels {

template <GemmFamily kFamily, uint32_t kVariant>
ISOLINE_DEVICE void gemm(const GemmArgs& args) {
  using Warp = std::conditional_t<kFamily.math == Math::kFma, FmaWarp<kFamily, kVariant>,
                                  MmaWarp<kFamily, kVariant>>;
  const GemmPipeline<kFamily, kVariant> pipeline(args);
  if (pipeline.is_empty()) return;
  Warp warp(args.layout);
  pipeline.run([&](uint32_t record) { warp.consume(record); });
  warp.put_sums();
  pipeline.finish();
}

#define ISOLINE_GEMM(name, variant)                                                            \
  ISOLINE_KERNEL(gemm_##name##_##variant, GemmArgs, tile_of(name##_family, variant).threads(), \
                 gemm<name##_family, variant>)
#define ISOLINE_GEMMS_2(name) ISOLINE_GEMM(name, 0) ISOLINE_GEMM(name, 1)
#define ISOLINE_GEMMS_3(name) ISOLINE_GEMMS_2(name) ISOLINE_GEMM(name, 2)
#define ISOLINE_GEMMS_4(name) ISOLINE_GEMMS_3(name) ISOLINE_GEMM(name, 3)
#define ISOLINE_GEMM_FAMILY(name, tiles, kind, math, has_zeros)                       \
  inline constexpr GemmFamily name##_family{WeightKind::kind, Math::math, has_zeros}; \
  static_assert(tile_count(name##_family) == (tiles));                                \
  ISOLINE_GEMMS_##tiles(name)
#define ISOLINE_ATTENTION(name, type, size)                                      \
  ISOLINE_KERNEL(attention_##name##_##size, AttentionArgs, kMmaAttentionThreads, \
                 attend_by_mma<DType::type, size>)

// clang-format off
ISOLINE_GEMM_FAMILIES(ISOLINE_GEMM_FAMILY)
ISOLINE_ATTENTION(bfloat16, kBf16, 64)
ISOLINE_ATTENTION(bfloat16, kBf16, 128)
ISOLINE_ATTENTION(bfloat16, kBf16, 256)
ISOLINE_ATTENTION(float16, kF16, 64)
ISOLINE_ATTENTION(float16, kF16, 128)
ISOLINE_ATTENTION(float16, kF16, 256)
ISOLINE_KERNEL(attention_fma, AttentionArgs, kFmaAttentionThreads, attend_by_fma)
ISOLINE_KERNEL(attention_merge, AttentionArgs, kMaxHeadSize, merge_segments)
ISOLINE_KERNEL(heads, HeadsArgs, kHeadsPerBlock * kSumLanes, prepare_heads)
ISOLINE_KERNEL(angles, AnglesArgs, 64, rotary_angles)
ISOLINE_KERNEL(row_norm, NormArgs, 1024, normalize)
ISOLINE_KERNEL(row_elementwise, ElementwiseArgs, kElementwiseThreads, elementwise)
ISOLINE_KERNEL(embedding, EmbeddingArgs, kElementwiseThreads, embed)
ISOLINE_KERNEL(quantize, QuantizeArgs, kQuantizeThreads, quantize_activations)
ISOLINE_KERNEL(sample, SampleArgs, 1024, sample_row)
ISOLINE_KERNEL(probe_mma, MmaProbeArgs, kWarpSize, multiply_fragments)
ISOLINE_KERNEL(probe_bandwidth, RateProbeArgs, kRateProbeThreads, read_memory)
ISOLINE_KERNEL(probe_mma_rate, RateProbeArgs, kRateProbeThreads, multiply_in_registers)
// clang-format on

}  // namespace isoline::backends::cuda::kernels
