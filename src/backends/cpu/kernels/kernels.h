#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/interface/int8_cache.h"
#include "base/activation_fn.h"
#include "base/dtype.h"

// The arithmetic of the CPU backend, compiled once for each instruction set. Every portable set
// gives the same bits, provided that the calling thread flushes denormals.
namespace isoline::backends::cpu {

// A panel holds this many output channels side by side, so that vector lanes are channels and each
// output is one sum in one fixed order. Element (k, channel) of a panel of interleave I is at
//
//   (k / I * kPanelWidth + channel) * I + k % I
inline constexpr size_t kPanelWidth = 64;

// The most panels that a kernel reads side by side.
inline constexpr size_t kMaxStreams = 4;

// BF16 is stored in pairs along k, as its dot-product instruction wants. So is FP8, which becomes
// it. Bytes are in fours.
constexpr size_t interleave_of(DType dtype) {
  if (dtype == DType::kInt8) return 4;
  return dtype == DType::kBf16 || is_float8(dtype) ? 2 : 1;
}

// A matmul reads a panel's elements divided by this, which is how E4M3 is cheapest to decode. For
// the same reason it reads E4M3's NaN as 480: the caller must keep that code out, or track it.
constexpr float gain_of(DType dtype) { return dtype == DType::kE4m3 ? 256 : 1; }

// How a kernel writes its results.
enum class Encoding : uint8_t {
  kF32,
  kBf16InF32,  // Rounded to BF16 but kept in floats, for a CPU that must widen them anyway.
  kBf16,
  kF16,
  kE4m3,  // Only `encode` writes these two.
  kE5m2,
};

constexpr size_t size_of(Encoding encoding) {
  if (encoding == Encoding::kE4m3 || encoding == Encoding::kE5m2) return 1;
  return encoding == Encoding::kBf16 || encoding == Encoding::kF16 ? 2 : 4;
}

struct Destination {
  std::byte* data;
  Encoding encoding;
};

inline Destination as_floats(float* data) {
  return {reinterpret_cast<std::byte*>(data), Encoding::kF32};
}

// Stretches of memory that are to be prefetched side by side, and how far that has come.
struct PrefetchStreams {
  static constexpr size_t kWays = 4;
  uintptr_t next[kWays];
};

// Kernels that are not portable add so many products of BF16 inputs at once, in their own order.
inline constexpr size_t kNativeDepth = 32;

struct Epilogue;

// sums[row][channel] = the sum over k of x[row][k] * panel[k][channel], as a chain of fused
// multiply-adds. The order is that of k, except that within a pair the odd element goes first.
struct GemmArgs {
  const std::byte* x;
  size_t x_stride;  // In bytes.
  // In floats; or kBf16, if the panel is in pairs and that is Kernels::bf16_operands.
  Encoding x_encoding;
  size_t rows;
  const std::byte* panel;
  DType panel_type;
  size_t depth;  // The number of k: a multiple of the panel's interleave.
  float* sums;
  size_t sums_stride;              // In floats.
  bool accumulate;                 // Continue the chains already in `sums`.
  const std::byte* prefetch_next;  // The panel that is likely to be next, to prefetch.
  PrefetchStreams* prefetch_streams =
      nullptr;  // What a kernel may prefetch instead, as many bytes as it reads.
  const Epilogue* epilogue = nullptr;  // One that will follow, whose rows a kernel may prefetch.
};

using checkpoint::Code;

// An integer panel is one stream of groups. Each is a scale for every channel, a byte of zero point
// for every channel if the format has them, and the codes of its blocks. E4M3 scales are in pairs,
// of channels c and c + 32. Bytes have an interleave of 4; so do nibbles, with element k + 4 in the
// high half of element k's byte. A zero point is one of the codes.
//
// A block of 5 or 6 bits ends with a word for each channel. Element k has its high bits in byte
// k % 4 of that, as field k / 4. Offsets follow the scales. With sub-scales, only the first group
// of a super-block has those two, and each group then has its sub-scales and any sub-offsets.
struct IntegerFormat {
  Code code;  // Not kE4m3.
  DType scale_type;
  bool has_zeros;
  bool has_offsets = false;
  bool has_sub_scales = false;
  size_t blocks_per_scale = 1;  // Of the inputs. With more, sub-scales are those of rotated_format.
};

// One residual term of one block of one token's inputs; see quant_blocks.h.
struct ActivationBlock {
  int8_t codes[kMaxQuantBlock];
  float scale;
  uint32_t start;  // What the weights' zero adds to a sum. Only this set of kernels can read it.
};

// Takes the place of its ActivationBlocks, if blocks_per_scale is more than one.
struct ActivationSuperBlock {
  alignas(64) int8_t codes[checkpoint::kSuperBlock];
  float scale;
  uint32_t start;                             // Minus the sum of the codes.
  uint32_t block_starts[kMaxBlocksPerScale];  // Only for nibbles.
};

// Rounds one token's inputs, which are in the order of the blocks, for weights of one code and
// symmetry.
struct QuantizeArgs {
  const std::byte* x;
  Encoding x_encoding;  // As for a GemmArgs.
  size_t blocks;
  IntegerFormat format;
  size_t terms;
  void* out;  // out[block or super-block * out_stride + residual term]
  size_t out_stride;
  const float* factors;  // For the inputs, in the same order; or null.
  size_t rotated_places;
};

// sums[row][channel] = the sum over blocks of dot * (weights' scale * inputs' scale), as a chain of
// fused multiply-adds, where dot is the exact sum of (code - zero) * input code. With offsets, each
// block then adds offset * (inputs' scale * -(the sum of their codes)) in the same way. A
// super-block is one link of the chain, and its sub-scales are part of its dot.
struct QuantGemmArgs {
  const void* x;  // x[block or super-block * x_stride + row]
  size_t x_stride;
  size_t rows;
  const std::byte* panel;
  size_t panel_bytes;
  IntegerFormat format;
  size_t blocks;
  size_t blocks_per_group;
  float* sums;  // [rows][kPanelWidth]
  const std::byte* prefetch_next;
  const Epilogue* epilogue = nullptr;  // As for a GemmArgs.
};

// sums[row] = (the sum of the row's parts) * scales, plus what was there if `accumulate`.
struct ScaledSums {
  size_t rows;
  const float* parts;  // [rows][parts_per_row][kPanelWidth]
  size_t parts_per_row;
  const float* scales;  // [kPanelWidth], or null for ones.
  float* sums;          // [rows][kPanelWidth]
  bool accumulate;
};

// Turns the sums of one panel into results: out = fn(sums + bias) + residual, or with a gate,
// fn(gate + gate_bias) * (sums + bias) + residual. Any pointer but `sums` and `out` may be null.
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
  ActivationFn activation_fn;
};

// The denominator of a softmax over some keys is sum * exp(max). No keys at all have a sum of zero.
struct Softmax {
  float max;
  float sum;
};

// Turns rows of scores, times `scale`, into unnormalized weights. A score of minus infinity gets
// exactly zero, which leaves every sum as it would be without it. May work in place.
struct SoftmaxArgs {
  size_t rows;
  const float* scores;
  size_t stride;  // In floats.
  size_t count;
  float scale;
  Destination out;
  size_t out_stride;  // In bytes.
  Softmax* softmax;   // By row.
};

// Unnormalized attention over some of the keys, for some rows.
struct Partial {
  Softmax* softmax;
  float* values;
  size_t stride;  // In floats.
};

// One run of a query, a key, a value or a row of weights; see int8_cache.h. Only a row's first run
// has the last two.
struct ActivationRun {
  int8_t codes[kRunLength];
  float scale;
  uint32_t start;  // See ActivationBlock.
};

enum class RunKind : uint8_t { kQueries, kCached, kWeights };

// Rounds rows, each under one scale.
struct QuantizeRunsArgs {
  RunKind kind;
  float* x;         // Overwritten.
  size_t x_stride;  // In floats.
  size_t rows;
  size_t runs;           // One, for weights.
  const float* factors;  // For weights, which are multiplied by them and not rotated.
  ActivationRun* out;    // out[run * out_stride + row]
  size_t out_stride;
};

// sums[row][channel] = dot * the row's scale, where dot is the exact sum of (code - 128) * input
// code. That is then multiplied by the channel's scale, or added to `sums` in the same rounding.
struct RunGemmArgs {
  const ActivationRun* x;  // x[run * rows + row]
  size_t rows;
  size_t runs;
  const std::byte* panel;
  const float* scales;  // By channel, or null.
  float* sums;
  size_t sums_stride;  // In floats.
  bool accumulate;     // Not with scales.
  const std::byte* prefetch_next;
};

// The columns of a recurrent state are padded to a multiple of this.
inline constexpr size_t kStateColumnUnit = 32;
inline constexpr size_t kMaxTaps = 16;
inline constexpr size_t kMaxRecurrenceTokens = 64;

// See graph::Convolution.
struct CausalConvolution {
  size_t rows;
  size_t channels;
  size_t length;
  const float* taps;  // [length][channels]
  float* history;     // [length - 1][channels]: the inputs before these, and then the latest.
  const float* x;
  float* out;
  size_t stride;  // Of `x` and `out`, in floats.
};

// Some columns of one head of a graph::GatedDelta.
struct Recurrence {
  size_t tokens;
  size_t key_size;
  size_t columns;
  const float* queries;  // [tokens][key_size], already scaled, as are the keys.
  const float* keys;
  const float* strengths;  // b
  const float* steps;      // a + step_bias
  float rate;
  float* state;   // key_size * columns, in an order that only this set of kernels knows.
  float* values;  // Replaced by the results.
  size_t stride;
};

struct Kernels {
  const char* name;
  bool is_portable;
  Encoding bf16_operands;  // The form in which `multiply` takes BF16 activations fastest.

  void (*multiply)(const GemmArgs& args);
  // The most rows that a multi-stream GEMV takes, which may be none. Floats have no format.
  size_t (*multi_stream_rows)(const IntegerFormat* format);
  // Up to kMaxStreams matmuls, which differ only in `panel`, `sums` and `prefetch_next`.
  void (*multi_stream_gemv)(const GemmArgs* args, size_t count);
  void (*quantize_activations)(const QuantizeArgs& rounding);
  void (*quant_gemm)(const QuantGemmArgs& args);
  void (*multi_stream_quant_gemv)(const QuantGemmArgs* args, size_t count);
  void (*add_scaled)(const ScaledSums& scaled);
  void (*finish)(const Epilogue& epilogue);

  // out = x * scale
  void (*encode)(const float* x, size_t count, float scale, Destination out);
  // May work in place.
  void (*rms_norm)(const float* x, const float* weight, size_t count, float epsilon,
                   Destination out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, size_t count,
                     float epsilon, Destination out);
  // See graph::Glu. Without `up`, it is graph::Unary.
  void (*glu)(ActivationFn fn, float clamp, float up_offset, const float* gates, const float* up,
              size_t count, Destination out);
  // out = a + b * scale. May work in place.
  void (*add)(const float* a, const float* b, float scale, size_t count, Destination out);
  // Turns x[j] and x[j + half] by the angle of cos[j] and sin[j]. May work in place.
  void (*rotate)(const float* x, const float* cos, const float* sin, size_t half, float* out);

  bool (*all_finite)(const float* x, size_t count);
  float (*maximum)(const float* x, size_t count);
  // out = exp((x - max) * scale), where no x exceeds max. Returns the sum of what it wrote.
  float (*exponentiate)(const float* x, size_t count, float max, float scale, Destination out);
  void (*softmax)(const SoftmaxArgs& args);
  // Folds the attention over some more keys into that over the keys before them.
  void (*merge)(Partial part, size_t rows, size_t columns, Partial total);
  void (*quantize_runs)(const QuantizeRunsArgs& args);
  void (*multiply_runs)(const RunGemmArgs& args);
  // As checkpoint::unrotate does.
  void (*unrotate)(float* values, size_t runs);

  void (*convolve)(const CausalConvolution& convolution);
  void (*recur)(const Recurrence& recurrence);

  // For measuring the machine. The first reads whole pages; the others multiply in registers, and
  // return how many operations that was.
  void (*probe_memory)(const std::byte* data, size_t bytes, bool in_quarters);
  size_t (*probe_arithmetic)(size_t rounds, Encoding operands);
  size_t (*probe_integers)(size_t rounds, Code code);
};

// The portable sets that this CPU can run, slowest first.
std::vector<const Kernels*> supported_kernels();

// The set that ISOLINE_ISA names, else the fastest.
const Kernels& select_kernels();

// What takes that one's place with native numerics; null if nothing does.
const Kernels* native_kernels();

}  // namespace isoline::backends::cpu
