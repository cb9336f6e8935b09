#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/dtype.h"

// The arithmetic of the CPU backend, compiled once for each instruction set. Every set gives the
// same bits, provided that the calling thread flushes denormals.
namespace isoline::backends::cpu {

// A panel holds this many output channels side by side, so that vector lanes are channels and each
// output is one sum in one fixed order. Element (k, channel) of a panel of interleave I is at
//
//   (k / I * kPanelWidth + channel) * I + k % I
inline constexpr size_t kPanelWidth = 64;

// BF16 is stored in pairs along k, as its dot-product instruction wants.
constexpr size_t interleave_of(DType dtype) { return dtype == DType::kBf16 ? 2 : 1; }

// How a kernel writes its results.
enum class Encoding : uint8_t {
  kF32,
  kBf16InF32,  // Rounded to BF16 but kept in floats, for a CPU that must widen them anyway.
  kBf16,
  kF16,
};

constexpr size_t size_of(Encoding encoding) {
  return encoding == Encoding::kBf16 || encoding == Encoding::kF16 ? 2 : 4;
}

struct Destination {
  std::byte* data;
  Encoding encoding;
};

// sums[row][channel] = the sum over k of x[row][k] * panel[k][channel], as a chain of fused
// multiply-adds. The order is that of k, except that within a BF16 pair the odd element goes first.
struct Product {
  const std::byte* x;
  size_t x_stride;  // In bytes.
  Encoding
      x_encoding;  // Not kF16; kBf16 only with a BF16 panel, and if it is Kernels::bf16_operands.
  size_t rows;
  const std::byte* panel;
  DType panel_type;
  size_t depth;  // The number of k: a multiple of the panel's interleave.
  float* sums;
  size_t sums_stride;         // In floats.
  bool accumulate;            // Continue the chains already in `sums`.
  const std::byte* upcoming;  // The panel that is likely to be next, to prefetch.
};

// Turns the sums of one panel into results: out = silu(gate + gate_bias) * (sums + bias) +
// residual. Any pointer but `sums` and `out` may be null, which drops its part of the formula.
struct Epilogue {
  size_t rows;
  const float* sums;  // [rows][kPanelWidth]
  const float* bias;
  const float* gate;  // [rows][kPanelWidth]
  const float* gate_bias;
  const float* residual;
  size_t residual_stride;  // In floats.
  Destination out;
  size_t out_stride;  // In bytes.
};

// The denominator of a softmax over some keys is sum * exp(max). No keys at all have a sum of zero.
struct Softmax {
  float max;
  float sum;
};

struct Kernels {
  const char* name;
  Encoding bf16_operands;  // The form in which `multiply` takes BF16 activations fastest.

  void (*multiply)(const Product& product);
  void (*finish)(const Epilogue& epilogue);

  // out = x * scale
  void (*encode)(const float* x, size_t count, float scale, Destination out);
  // May work in place.
  void (*rms_norm)(const float* x, const float* weight, size_t count, float epsilon,
                   Destination out);
  // Turns x[j] and x[j + half] by the angle of cos[j] and sin[j]. May work in place.
  void (*rotate)(const float* x, const float* cos, const float* sin, size_t half, float* out);

  bool (*all_finite)(const float* x, size_t count);
  float (*maximum)(const float* x, size_t count);
  // out = exp((x - max) * scale), where no x exceeds max. Returns the sum of what it wrote.
  float (*exponentiate)(const float* x, size_t count, float max, float scale, Destination out);
  // Folds the unnormalized attention over some more keys into that over the keys before them.
  void (*merge)(Softmax part, const float* part_values, size_t count, Softmax& total,
                float* total_values);

  // For measuring the machine. The first reads whole pages; the second multiplies in registers, and
  // returns how many operations that was.
  void (*probe_memory)(const std::byte* data, size_t bytes);
  size_t (*probe_arithmetic)(size_t rounds, Encoding operands);
};

// The sets that this CPU can run, slowest first.
std::vector<const Kernels*> supported_kernels();

// The set that ISOLINE_ISA names, else the fastest.
const Kernels& select_kernels();

}  // namespace isoline::backends::cpu
