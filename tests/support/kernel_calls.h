#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/flush_denormals.h"
#include "support/integer_calls.h"
#include "support/numbers.h"
#include "support/recurrent_calls.h"

// The kernels, called on vectors. Each buffer has its exact size, for the address sanitizer.
namespace isoline::test {

using backends::cpu::Encoding;
using backends::cpu::Kernels;
using backends::cpu::kPanelWidth;

inline constexpr std::array kEncodings{Encoding::kF32, Encoding::kBf16InF32, Encoding::kBf16,
                                       Encoding::kF16};
inline constexpr std::array kFloat8Encodings{Encoding::kE4m3, Encoding::kE5m2};

constexpr DType storage_of(Encoding encoding) {
  if (encoding == Encoding::kE4m3) return DType::kE4m3;
  if (encoding == Encoding::kE5m2) return DType::kE5m2;
  if (encoding == Encoding::kF16) return DType::kF16;
  return encoding == Encoding::kBf16 ? DType::kBf16 : DType::kF32;
}

// The `count` values that write(destination) leaves there.
template <typename Write>
std::vector<float> written(size_t count, Encoding encoding, const Write& write) {
  std::vector<std::byte> bytes(count * size_of(encoding));
  write(backends::cpu::Destination{bytes.data(), encoding});
  std::vector<float> values(count);
  widen(storage_of(encoding), bytes.data(), values);
  return values;
}

// A matmul with one panel. The operands must be exact in the formats that they are given in.
struct PanelGemm {
  DType panel_type;
  bool bf16_input;  // Only with a panel in pairs.
  size_t rows;
  size_t depth;
  std::vector<float> x;        // [rows][depth]
  std::vector<float> weights;  // [depth][kPanelWidth]
  std::vector<float> start;    // [rows][kPanelWidth]; empty to start from zero.

  template <typename Draw>
  static PanelGemm random(Numbers& numbers, const Draw& draw) {
    PanelGemm matmul{.panel_type = kDTypes[numbers.below(kDTypes.size())]};
    matmul.bf16_input = matmul.panel_type == DType::kBf16 && numbers.below(3) != 0;
    matmul.rows = 1 + numbers.below(14);
    matmul.depth = round_up(1 + numbers.below(40), backends::cpu::interleave_of(matmul.panel_type));
    matmul.x = rounded_to(matmul.bf16_input ? DType::kBf16 : DType::kF32,
                          draw(matmul.rows * matmul.depth));
    matmul.weights = rounded_to(matmul.panel_type, draw(matmul.depth * kPanelWidth));
    if (numbers.below(2) == 0) matmul.start = draw(matmul.rows * kPanelWidth);
    return matmul;
  }

  // Every finite code is as likely as any other.
  template <typename Draw>
  static PanelGemm random_float8(Numbers& numbers, size_t rows, size_t depth, const Draw& draw) {
    PanelGemm matmul{kFloat8Types[numbers.below(2)], numbers.below(2) == 0, rows, depth};
    matmul.x = rounded_to(matmul.bf16_input ? DType::kBf16 : DType::kF32, draw(rows * depth));
    for (const uint8_t code : numbers.bytes(depth * kPanelWidth, 256)) {
      const float weight = value_of(matmul.panel_type, code);
      matmul.weights.push_back(std::isnan(weight) ? 0 : weight);
    }
    if (numbers.below(2) == 0) matmul.start = draw(rows * kPanelWidth);
    return matmul;
  }

  std::vector<float> run(const Kernels& kernels) const {
    const size_t interleave = backends::cpu::interleave_of(panel_type);
    std::vector<float> packed(weights.size());
    for (size_t k = 0; k < depth; ++k) {
      for (size_t channel = 0; channel < kPanelWidth; ++channel) {
        packed[(k / interleave * kPanelWidth + channel) * interleave + k % interleave] =
            weights[k * kPanelWidth + channel];
      }
    }
    return run(kernels, stored_as(panel_type, packed));
  }

  // With `panel` in place of the weights.
  std::vector<float> run(const Kernels& kernels, const std::vector<std::byte>& panel) const {
    const Encoding encoding = bf16_input ? kernels.bf16_operands : Encoding::kF32;
    const std::vector<std::byte> input = stored_as(storage_of(encoding), x);
    std::vector<float> sums = start;
    sums.resize(rows * kPanelWidth, kNan);
    kernels.multiply({.x = input.data(),
                      .x_stride = depth * size_of(encoding),
                      .x_encoding = encoding,
                      .rows = rows,
                      .panel = panel.data(),
                      .panel_type = panel_type,
                      .depth = depth,
                      .sums = sums.data(),
                      .sums_stride = kPanelWidth,
                      .accumulate = !start.empty(),
                      .prefetch_next = panel.data()});
    return sums;
  }
};

using Results = std::map<std::string, std::vector<float>>;

// Kernels read FP8 as float16, whose subnormals an emulator may flush. So results that depend on
// those go by another name, which starts with what this returns, and the rest have none.
inline std::string sort_out_subnormals(DType dtype, std::vector<float>& values, bool keep) {
  if (dtype == DType::kF32 || dtype == DType::kBf16) return "";
  if (keep) return "subnormal_";
  for (float& value : values) {
    if (std::abs(value) < (dtype == DType::kE4m3 ? 0x1p-6F : 0x1p-14F)) value = 0;
  }
  return "";
}

inline Results exercise_quantized(const Kernels& kernels, uint64_t seed) {
  Numbers numbers(~seed);
  // Among awkward values alone, most sums would be zero or not finite.
  const bool awkward = numbers.below(2) == 0;
  const auto draw = [&](size_t n) { return awkward ? numbers.awkward(n) : numbers.ordinary(n); };
  const bool subnormals = numbers.below(2) == 0;
  Results results;

  IntegerCall call = seed % 8 == 0 ? IntegerCall::random(numbers, 32 + seed % 7, draw, 11)
                                   : IntegerCall::random(numbers, 1 + seed % 7, draw);
  std::string prefix = sort_out_subnormals(call.format.scale_type, call.scales, subnormals);
  sort_out_subnormals(call.format.scale_type, call.offsets, subnormals);
  results[prefix + "multiply_integers"] = call.run(kernels);

  const size_t depth =
      seed % 29 == 0 ? 262 : 2 + 2 * numbers.below(4);  // Beyond a slice, or short.
  auto matmul = PanelGemm::random_float8(numbers, 1 + seed % 8, depth, draw);
  prefix = sort_out_subnormals(matmul.panel_type, matmul.weights, subnormals);
  if (awkward) matmul.weights[numbers.below(matmul.weights.size())] = kNan;
  results[prefix + std::string(name_of(matmul.panel_type)) + "_multiply"] = matmul.run(kernels);

  const std::vector<float> x = draw(1 + numbers.below(70));
  for (const Encoding encoding : kFloat8Encodings) {
    results[std::string(name_of(storage_of(encoding))) + "_encode"] =
        written(x.size(), encoding, [&](auto out) { kernels.encode(x.data(), x.size(), 3, out); });
  }
  return results;
}

// Calls every kernel on awkward values that depend on the seed alone. Returns the results by name.
inline Results exercise(const Kernels& kernels, uint64_t seed) {
  using backends::cpu::Destination;
  const FlushDenormals flush;
  Numbers numbers(seed);
  const auto draw = [&](size_t count) { return numbers.awkward(count); };
  const size_t count = 1 + numbers.below(70);
  const Encoding encoding = kEncodings[numbers.below(kEncodings.size())];
  const std::array rows{draw(count), draw(count), draw(count), draw(2 * count)};
  const float* x = rows[0].data();
  const std::string format = std::string(name_of(storage_of(encoding))) + "_";
  Results results = exercise_quantized(kernels, seed);

  const auto matmul = PanelGemm::random(numbers, draw);
  results[std::string(name_of(matmul.panel_type)) + "_multiply"] = matmul.run(kernels);
  const std::array parts{draw(kPanelWidth), draw(kPanelWidth), draw(kPanelWidth), draw(kPanelWidth),
                         draw(kPanelWidth)};
  results[format + "finish"] = written(kPanelWidth, encoding, [&](Destination out) {
    kernels.finish({.rows = 1,
                    .sums = parts[0].data(),
                    .bias = parts[1].data(),
                    .gate = parts[2].data(),
                    .gate_bias = parts[3].data(),
                    .residual = parts[4].data(),
                    .out = out,
                    .activation_fn = ActivationFn::kSilu});
  });
  results[format + "encode"] =
      written(count, encoding, [&](Destination out) { kernels.encode(x, count, 1, out); });
  results[format + "rms_norm"] = written(count, encoding, [&](Destination out) {
    kernels.rms_norm(x, rows[1].data(), count, 1e-6F, out);
  });
  results["rotate"].resize(2 * count);
  kernels.rotate(rows[3].data(), rows[1].data(), rows[2].data(), count, results["rotate"].data());
  results["all_finite"] = {kernels.all_finite(x, count) ? 1.0F : 0.0F};

  // Zeros and denormals compare equal, and which of them is the maximum changes no exponential.
  const float max = kernels.maximum(x, count);
  results["maximum"] = {max == 0 ? 0 : max};
  results[format + "exponentiate"] = written(count, encoding, [&](Destination out) {
    results["exponentiate_sum"] = {kernels.exponentiate(x, count, max, 0.7F, out)};
  });

  const std::vector<float> maxima = draw(2);
  backends::cpu::Softmax total{maxima[0], 3.3F};
  results["merge"] = rows[1];
  backends::cpu::Softmax part{maxima[1], 1.7F};
  std::vector<float> values(x, x + count);
  kernels.merge({&part, values.data()}, 1, count, {&total, results["merge"].data()});
  results["merge_sum"] = {total.sum};

  results[format + "gate"] = written(count, encoding, [&](Destination out) {
    kernels.glu(static_cast<ActivationFn>(seed % 7), seed % 2 == 0 ? INFINITY : 0.5F, 1, x,
                rows[1].data(), count, out);
  });
  results[format + "add"] = written(
      count, encoding, [&](Destination out) { kernels.add(x, rows[1].data(), 0.3F, count, out); });
  constexpr size_t kColumns = backends::cpu::kStateColumnUnit;
  results["convolve"] =
      ConvolutionCall::random(4, kColumns, 1 + seed % 4, draw).run(kernels, 1 + seed % 3);
  // Now and then more tokens than a vector has lanes.
  const size_t tokens = seed % 7 == 0 ? 19 : 3;
  results["recur"] = RecurrenceCall::random(numbers, tokens, 1 + seed % 3, kColumns, draw)
                         .run(kernels, tokens - 1);
  return results;
}

}  // namespace isoline::test
