#pragma once

#include <cstdint>

namespace isoline::backends::cuda::kernels {

// Registers that are loaded or stored with one instruction.
template <typename T, uint32_t kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T elements[kCount];

  constexpr T& operator[](uint32_t i) { return elements[i]; }
  constexpr const T& operator[](uint32_t i) const { return elements[i]; }
};

using Words2 = Vector<uint32_t, 2>;
using Words4 = Vector<uint32_t, 4>;
using Floats2 = Vector<float, 2>;
using Floats4 = Vector<float, 4>;

// What the driver makes of a matrix of bytes, so that one instruction can copy a *box* of it.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

inline constexpr uint32_t kWarpSize = 32;
inline constexpr uint32_t kWarpgroupSize = 4 * kWarpSize;

}  // namespace isoline::backends::cuda::kernels
