#pragma once

#include "backends/cuda/device_sampler.h"
#include "backends/cuda/step_buffer.h"

namespace isoline::backends::cuda {

// The first rows of a value, once the stream has come this far.
Matrix read_value(const Program& program, const Stream& stream, graph::ValueId value, size_t rows);

// The self-check's short prompt reaches only some kernels. These run the rest on random inputs, and
// fail unless they give the same bits: a matmul of each family with every tile, attention with and
// without split decoding, and the sampler beside the host's.
void check_tiles(const Program& program, StepBuffer& steps, const Stream& stream);
void check_split_decoding(const Program& program, StepBuffer& steps, const Stream& stream);
void check_sampler(const Program& program, DeviceSampler& sampler, const Stream& stream);

}  // namespace isoline::backends::cuda
