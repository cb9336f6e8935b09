#pragma once

#include "backends/cuda/device_sampler.h"
#include "backends/cuda/step_buffer.h"

// The self-check's short prompt reaches only some kernels, and waits after each group. These run
// the rest, and fail unless they give the same bits.
namespace isoline::backends::cuda {

// The first node at which wgmma gives other bits than mma.sync, or null. It alone does not fail.
const graph::Node* find_wgmma_mismatch(const Program& program, StepBuffer& steps);
// A matmul of each family, with every other tile.
void check_tiles(const Program& program, StepBuffer& steps);
// Attention over two segments, with and without splitting them.
void check_split_decoding(const Program& program, StepBuffer& steps, bool uses_wgmma);
// Beside the host's.
void check_sampler(const Program& program, DeviceSampler& sampler);
// A step as it is served, with a CUDA graph and dependent launch, and one group at a time.
void check_overlapped_launches(Backend& backend, const Capacity& capacity);

}  // namespace isoline::backends::cuda
