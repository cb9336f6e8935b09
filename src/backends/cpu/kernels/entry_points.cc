// Compiled once for each instruction set, with ISOLINE_ISA naming it; see cmake/kernels.cmake.

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/int8_attention.h"
#include "backends/cpu/kernels/multi_stream_gemv.h"
#include "backends/cpu/kernels/probes.h"
#include "backends/cpu/kernels/quant_gemm.h"
#include "backends/cpu/kernels/quantize_activations.h"
#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/super_block_gemm.h"

#define ISOLINE_QUOTE(word) #word
#define ISOLINE_NAME_OF(macro) ISOLINE_QUOTE(macro)

namespace isoline::backends::cpu::ISOLINE_ISA {

extern constinit const Kernels kKernels{
    .name = ISOLINE_NAME_OF(ISOLINE_ISA),
    .is_portable = kIsPortable,
    .bf16_operands = kBf16Operands,
    .multiply = multiply,
    .multi_stream_rows = multi_stream_rows,
    .multi_stream_gemv = multi_stream_gemv,
    .quantize_activations = quantize_activations,
    .quant_gemm = quant_gemm,
    .multi_stream_quant_gemv = multi_stream_quant_gemv,
    .add_scaled = add_scaled,
    .finish = finish,
    .encode = encode,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .glu = glu,
    .add = add,
    .rotate = rotate,
    .all_finite = all_finite,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .softmax = softmax,
    .merge = merge,
    .quantize_runs = quantize_runs,
    .multiply_runs = multiply_runs,
    .unrotate = unrotate,
    .convolve = convolve,
    .recur = recur,
    .probe_memory = probe_memory,
    .probe_arithmetic = probe_arithmetic,
    .probe_integers = probe_integers,
};

}  // namespace isoline::backends::cpu::ISOLINE_ISA
