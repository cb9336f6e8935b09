#pragma once

#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE void multiply_fragments(const MmaProbeArgs& args) {
  const size_t lane = block_x() * kWarpSize + lane_index();
  const auto a = load_as<Words4>(args.a + lane * sizeof(Words4));
  const auto b = load_as<Words2>(args.b + lane * sizeof(Words2));
  auto c = load_as<Floats4>(args.c + lane * sizeof(Floats4));
  args.type == DType::kBf16 ? mma_bf16(c, a, b[0], b[1]) : mma_f16(c, a, b[0], b[1]);
  store_as(args.c + lane * sizeof(Floats4), c);
}

// Both write a result only if it is one that hardly comes, which keeps the compiler from
// dropping the work.
ISOLINE_DEVICE void read_memory(const RateProbeArgs& args) {
  const size_t stride = size_t{grid_y()} * kRateProbeThreads * sizeof(Words4);
  uint32_t seen = 0;
  ISOLINE_UNROLL_BY_4
  for (size_t at = (size_t{block_y()} * kRateProbeThreads + thread_index()) * sizeof(Words4);
       at < args.bytes; at += stride) {
    const auto words = load_as<Words4>(args.data + at);
    seen += words[0] + words[1] + words[2] + words[3];
  }
  if (seen == 0x1234'5679U) store_as(args.data, seen);
}

ISOLINE_DEVICE void multiply_in_registers(const RateProbeArgs& args) {
  const uint32_t bits = 0x3C00'3C00U ^ (thread_index() * 0x9E37'79B9U & 0x80FF'80FFU);
  Floats4 sums[kRateProbeChains] = {};
  for (uint32_t round = 0; round < args.rounds; ++round) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRateProbeChains; ++i) {
      mma_bf16(sums[i], {bits, bits + 1, bits + 2, bits + 3}, bits + i, bits);
    }
  }
  float total = 0;
  ISOLINE_UNROLL
  for (const Floats4& chain : sums) total += chain[0];
  if (total == 12345.678F) store_as(args.data, total);
}

// All four warps get the same fragments, and only B's first eight columns count.
template <DType kType>
ISOLINE_DEVICE void multiply_fragments_by_wgmma(const MmaProbeArgs& args) {
  const size_t lane = block_x() * kWarpSize + lane_index();
  auto a = load_as<Words4>(args.a + lane * sizeof(Words4));
  const auto b = load_as<Words2>(args.b + lane * sizeof(Words2));
  Floats4 c[8] = {load_as<Floats4>(args.c + lane * sizeof(Floats4))};
  if (const uint32_t piece = warp_index(); piece < 2) {
    store_shared(swizzled(lane_index() / 4, piece) + lane_index() % 4 * 4,
                 piece == 0 ? b[0] : b[1]);
  }
  fence_async_proxy();
  barrier();
  complete_wgmmas([&] { wgmma<kType, false>(c, a, descriptor_of(0)); }, c, a);
  if (warp_index() == 0) store_as(args.c + lane * sizeof(Floats4), c[0]);
}

// A round has the work of a round of multiply_in_registers.
ISOLINE_DEVICE void repeat_wgmma(const RateProbeArgs& args) {
  const uint32_t bits = 0x3C00'3C00U ^ (thread_index() * 0x9E37'79B9U & 0x80FF'80FFU);
  Words4 a{bits, bits + 1, bits + 2, bits + 3};
  for (uint32_t at = 16 * thread_index(); at < kWgmmaProbeBytes; at += 16 * kRateProbeThreads) {
    store_shared(at, a);
  }
  fence_async_proxy();
  barrier();
  Floats4 sums[kRateProbeChains] = {};
  for (uint32_t round = 0; round < args.rounds; ++round) {
    complete_wgmmas([&] { wgmma<DType::kBf16, false>(sums, a, descriptor_of(0)); }, sums, a);
  }
  if (sums[0][0] == 12345.678F) store_as(args.data, sums[0][0]);
}

}  // namespace isoline::backends::cuda::kernels
