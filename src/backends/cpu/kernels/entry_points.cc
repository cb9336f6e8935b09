// Compiled once for each instruction set, with ISOLINE_ISA naming it; see cmake/kernels.cmake.

#include "backends/cpu/kernels/abreast.h"
#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/integer_product.h"
#include "backends/cpu/kernels/probes.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/kernels/round_inputs.h"
#include "backends/cpu/kernels/rows.h"

#define ISOLINE_QUOTE(word) #word
#define ISOLINE_NAME_OF(macro) ISOLINE_QUOTE(macro)

namespace isoline::backends::cpu::ISOLINE_ISA {

extern constinit const Kernels kKernels{
    .name = ISOLINE_NAME_OF(ISOLINE_ISA),
    .bf16_operands = kBf16Operands,
    .rows_abreast = kRowsAbreast,
    .multiply = multiply,
    .multiply_abreast = multiply_abreast,
    .round_inputs = round_inputs,
    .multiply_integers = multiply_integers,
    .multiply_integers_abreast = multiply_integers_abreast,
    .add_scaled = add_scaled,
    .finish = finish,
    .encode = encode,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .gate = gate,
    .add = add,
    .rotate = rotate,
    .all_finite = all_finite,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .weigh = weigh,
    .merge = merge,
    .convolve = convolve,
    .recur = recur,
    .probe_memory = probe_memory,
    .probe_arithmetic = probe_arithmetic,
    .probe_integers = probe_integers,
};

}  // namespace isoline::backends::cpu::ISOLINE_ISA
