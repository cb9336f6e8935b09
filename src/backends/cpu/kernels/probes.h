#pragma once

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/quant_gemm.h"

// Loops that do nothing but load, or nothing but multiply, to find the machine's limits.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline void keep(Floats x) { [[maybe_unused]] const volatile Floats sink = x; }

// Which way is faster depends on the processor: one prefetched stream, or four side by side.
inline void probe_memory(const std::byte* data, size_t bytes, bool in_quarters) {
  Words seen{};
  for (size_t offset = 0; offset < bytes; offset += 4 * kCacheLine) {
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) {
      const std::byte* line =
          data + (in_quarters ? (offset + i * bytes) / 4 : offset + i * kCacheLine);
      if (!in_quarters) prefetch(reinterpret_cast<uintptr_t>(line) + kStreamBytes);
      seen |= load_raw<Words>(line);
    }
  }
  keep(floats_of(seen));
}

template <typename Step>
size_t repeat_matmuls(size_t rounds) {
  const volatile float unknown = 1;
  const Floats x = splat(unknown);
  Floats sums[kAccumulators];
#pragma GCC unroll 32
  for (Floats& sum : sums) sum = splat(unknown);
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (Floats& sum : sums) sum = Step::accumulate(x, x, sum);
  }
#pragma GCC unroll 32
  for (const Floats& sum : sums) keep(sum);
  return rounds * kAccumulators * kLanes * 2 * Step::kInterleave;
}

inline size_t probe_arithmetic(size_t rounds, [[maybe_unused]] Encoding operands) {
#if defined(ISOLINE_HAS_AMX_BF16)
  if (operands == Encoding::kBf16) return amx::repeat_bf16_matmuls(rounds);
#elif defined(ISOLINE_HAS_BF16_DOT)
  if (operands == Encoding::kBf16) return repeat_matmuls<Operands<Bf16, Bf16>>(rounds);
#endif
  return repeat_matmuls<Operands<float, float>>(rounds);
}

template <Code kCode>
size_t repeat_quant_matmuls(size_t rounds) {
  const volatile uint32_t unknown = 1;
  const Words w = Words{} + unknown;
  Words sums[kAccumulators];
#pragma GCC unroll 32
  for (Words& sum : sums) sum = Words{} + unknown;
  // The sums serve as inputs too, so that no product can be computed once for all.
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (Words& sum : sums) sum = Dot<kCode>::accumulate(w, sum, sum);
  }
#pragma GCC unroll 32
  for (const Words& sum : sums) keep(floats_of(sum));
  return rounds * kAccumulators * kLanes * 2 * kStepLength;
}

inline size_t probe_integers(size_t rounds, Code code) {
#if defined(ISOLINE_HAS_AMX)
  if (amx::takes(code)) return amx::repeat_matmuls(rounds);
#endif
  return code == Code::kUint8 ? repeat_quant_matmuls<Code::kUint8>(rounds)
                              : repeat_quant_matmuls<Code::kUint4>(rounds);
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
