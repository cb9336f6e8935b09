#pragma once

#include "backends/cpu/kernels/vec.h"

namespace isoline::backends::cpu::ISOLINE_ISA::amx {

inline constexpr size_t kRows = 16;
inline constexpr size_t kRowBytes = 64;

struct alignas(64) Shapes {
  uint8_t palette[16];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

inline constexpr Shapes kWholeShapes{.palette = {1},
                                     .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                     .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

// GCC's intrinsics do not say what memory they read, so it would drop the stores that fill it.
[[gnu::always_inline]] inline void expose([[maybe_unused]] const void* first,
                                          [[maybe_unused]] const void* second = nullptr) {
  asm volatile("" : : "r"(first), "r"(second) : "memory");
}

// Holds the matrix unit's eight registers.
class Registers {
 public:
  explicit Registers(const Shapes& shapes) {
    expose(&shapes);
    _tile_loadconfig(&shapes);
  }
  ~Registers() { _tile_release(); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
};

// Adds registers 4 and 5, of inputs, times 6 and 7, of unsigned weights, to the sums in 0 to 3.
[[gnu::always_inline]] inline void multiply_two_by_two() {
  _tile_dpbsud(0, 4, 6);
  _tile_dpbsud(1, 4, 7);
  _tile_dpbsud(2, 5, 6);
  _tile_dpbsud(3, 5, 7);
}

// Multiplies in registers, and returns how many operations that was.
inline size_t repeat_matmuls(size_t rounds) {
  const Registers registers(kWholeShapes);
  for (size_t round = 0; round < rounds; ++round) multiply_two_by_two();
  return rounds * 4 * kRows * kLanes * kRowBytes * 2;
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA::amx
