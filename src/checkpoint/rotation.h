#pragma once

#include <cstddef>
#include <span>

// A fixed Hadamard rotation of each whole run of 64 columns; any columns after the last run stay as
// they are. Rotating both the weights and the inputs leaves their product unchanged, and spreads
// their outliers, so that 256 of them can share a scale.
namespace isoline::checkpoint {

inline constexpr size_t kRotatedRun = 64;

constexpr size_t rotated_columns(size_t columns) { return columns / kRotatedRun * kRotatedRun; }

// What element i is multiplied by first. The signs are a bent function, which spreads a run's mean
// evenly where the plain transform would gather it into one element.
constexpr float rotation_gain(size_t i) {
  constexpr unsigned kParities = 0x96;
  return (kParities >> (i & i >> 3U & 7U) & 1U) != 0 ? -0.125F : 0.125F;
}

// The gains, and then butterflies (a, b) -> (a + b, a - b) at distances of 1, 2 and so on to 32.
// Every backend keeps that order.
void rotate(std::span<float> row);
// The same butterflies, and then the gains.
void unrotate(std::span<float> row);

}  // namespace isoline::checkpoint
