#include "emulator/warp_ops.h"

#include <algorithm>
#include <cstring>

namespace isoline::emulator {
namespace {

using namespace backends::cuda;
using Inputs = std::span<const LaneInput, kWarpSize>;
using Outputs = std::span<Words4, kWarpSize>;

// Lanes 8m to 8m + 7 have the rows of matrix m. Lane l gets two elements of each matrix: of row
// l / 4, or if transposed, of column l / 4.
void load_matrices(bool transposes, Inputs in, Outputs out) {
  for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
    for (uint32_t m = 0; m < 4; ++m) {
      const auto element = [&](uint32_t row) {
        return in[8 * m + row].a[lane / 8] >> (lane / 4 % 2 * 16) & 0xFFFFU;
      };
      out[lane][m] = transposes ? element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16U
                                : in[8 * m + lane / 4].a[lane % 4];
    }
  }
}

void multiply_floats(const TensorCoreClass& cores, DType type, Inputs in, Outputs out) {
  MmaFragments warp;
  for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
    std::memcpy(warp.a[lane], &in[lane].a, sizeof warp.a[lane]);
    std::memcpy(warp.b[lane], &in[lane].b, sizeof warp.b[lane]);
    std::memcpy(warp.c[lane], &in[lane].c, sizeof warp.c[lane]);
  }
  multiply_as_tensor_cores(cores, type, warp);
  std::memcpy(out.data(), warp.c, sizeof warp.c);
}

void multiply_bytes(Inputs in, Outputs out) {
  uint8_t a[16][32];
  int8_t b[8][32];
  for (int lane = 0; lane < 32; ++lane) {
    for (int reg = 0; reg < 4; ++reg) {
      const auto [row, k] = place_in_a(lane, 4 * reg, 4);
      std::memcpy(&a[row][k], &in[lane].a[reg], 4);
    }
    for (int reg = 0; reg < 2; ++reg) {
      const auto [k, column] = place_in_b(lane, 4 * reg, 4);
      std::memcpy(&b[column][k], &in[lane].b[reg], 4);
    }
  }
  for (int i = 0; i < 32 * 4; ++i) {
    const auto [row, column] = place_in_c(i / 4, i % 4);
    int32_t sum = 0;
    for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
    out[i / 4][i % 4] = in[i / 4].c[i % 4] + sum;
  }
}

}  // namespace

void perform(WarpOp op, const TensorCoreClass& cores, Inputs in, Outputs out) {
  switch (op) {
    case WarpOp::kShuffle:
      for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
        out[lane][0] = in[(lane ^ in[lane].a[1]) % kWarpSize].a[0];
      }
      return;
    case WarpOp::kReduce: {
      Words4 all{};
      for (const LaneInput& lane : in) all = {std::max(all[0], lane.a[0]), all[1] + lane.a[0]};
      return static_cast<void>(std::ranges::fill(out, all));
    }
    case WarpOp::kLoadMatrices: return load_matrices(false, in, out);
    case WarpOp::kLoadTransposed: return load_matrices(true, in, out);
    case WarpOp::kMmaBf16: return multiply_floats(cores, DType::kBf16, in, out);
    case WarpOp::kMmaF16: return multiply_floats(cores, DType::kF16, in, out);
    case WarpOp::kMmaBytes: return multiply_bytes(in, out);
  }
}

}  // namespace isoline::emulator
