#pragma once

#include <cstdint>

namespace isoline {

// Makes this thread treat denormal floats as zero while the object lives. The BF16 dot product
// always does, so the other instruction sets must as well to give its bits.
class FlushDenormals {
 public:
  FlushDenormals() { write(saved_ | kFlushBits); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  using Register = uint32_t;
  static constexpr Register kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero.
  static Register read() { return __builtin_ia32_stmxcsr(); }
  static void write(Register value) { __builtin_ia32_ldmxcsr(value); }
#elif defined(__aarch64__)
  using Register = uint64_t;
  static constexpr Register kFlushBits = 1U << 24U;  // FPCR: flush to zero.
  static Register read() {
    Register value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
#error "isoline runs on x86-64 and AArch64"
#endif

  Register saved_ = read();
};

}  // namespace isoline
