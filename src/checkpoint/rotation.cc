#include "checkpoint/rotation.h"

#include <array>
#include <cstring>

namespace isoline::checkpoint {
namespace {

using FloatQuad = float __attribute__((vector_size(16)));

constexpr auto kRotationGains = [] {
  std::array<float, kRotatedRun> gains{};
  for (size_t i = 0; i < gains.size(); ++i) gains[i] = rotation_gain(i);
  return gains;
}();

void apply_gains(float* run) {
  for (size_t i = 0; i < kRotatedRun; ++i) run[i] *= kRotationGains[i];
}

void apply_butterflies(float* run) {
  std::array<FloatQuad, kRotatedRun / 4> quads;
  std::memcpy(quads.data(), run, sizeof quads);
#pragma GCC unroll 16
  for (FloatQuad& x : quads) {
    x = __builtin_shufflevector(x, x, 1, 0, 3, 2) + x * FloatQuad{1, -1, 1, -1};
    x = __builtin_shufflevector(x, x, 2, 3, 0, 1) + x * FloatQuad{1, 1, -1, -1};
  }
#pragma GCC unroll 4
  for (size_t distance = 1; distance < quads.size(); distance *= 2) {
#pragma GCC unroll 16
    for (size_t i = 0; i < quads.size(); ++i) {
      if ((i & distance) != 0) continue;
      const FloatQuad a = quads[i];
      quads[i] = a + quads[i | distance];
      quads[i | distance] = a - quads[i | distance];
    }
  }
  std::memcpy(run, quads.data(), sizeof quads);
}

}  // namespace

void rotate(std::span<float> row) {
  for (size_t first = 0; first < rotated_columns(row.size()); first += kRotatedRun) {
    apply_gains(&row[first]);
    apply_butterflies(&row[first]);
  }
}

void unrotate(std::span<float> row) {
  for (size_t first = 0; first < rotated_columns(row.size()); first += kRotatedRun) {
    apply_butterflies(&row[first]);
    apply_gains(&row[first]);
  }
}

}  // namespace isoline::checkpoint
