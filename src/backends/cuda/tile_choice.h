#pragma once

#include "backends/cuda/kernels/gemm_args.h"

namespace isoline::backends::cuda {

struct GpuShape {
  int architecture = 0;  // 90 for sm_90.
  size_t multiprocessors = 0;
};

// Of the first `count` tiles, the one with which this GPU should finish a matmul soonest. The
// choice changes no bit.
uint32_t choose_tile(const GpuShape& gpu, GemmFamily family, uint32_t count, size_t rows,
                     size_t channels);

// For a matmul on wgmma that is not grouped.
Sharing choose_sharing(GemmTile tile, size_t token_tiles, size_t channel_tiles);

struct RingChoice {
  DecodeRing ring;
  size_t shared_bytes;
};
// For a tile for decoding, whose launch has so many blocks of at most so many rows.
RingChoice choose_ring(const GpuShape& gpu, GemmFamily family, GemmTile tile,
                       const MatrixLayout& layout, size_t rows, size_t blocks);

}  // namespace isoline::backends::cuda
