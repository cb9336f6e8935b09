#include "backends/cpu/native_numerics.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/flush_denormals.h"
#include "base/random.h"
#include "base/stopwatch.h"

namespace isoline::backends::cpu {
namespace {

// Random inputs and a random panel, of sizes so unlike that the order of the sums shows.
class TrialMatmul {
 public:
  TrialMatmul(const Kernels& kernels, size_t rows, size_t depth)
      : kernels_(kernels),
        rows_(rows),
        depth_(depth),
        x_(draw(rows * depth, "inputs")),
        weights_(draw(depth * kPanelWidth, "weights")),
        encoded_x_(encoded(x_, kernels.bf16_operands)),
        panel_(encoded(weights_, Encoding::kBf16)),
        sums_(rows * kPanelWidth) {}

  const std::vector<float>& run() {
    const FlushDenormals flush;
    kernels_.multiply({.x = encoded_x_.data(),
                       .x_stride = encoded_x_.size() / rows_,
                       .x_encoding = kernels_.bf16_operands,
                       .rows = rows_,
                       .panel = panel_.data(),
                       .panel_type = DType::kBf16,
                       .depth = depth_,
                       .sums = sums_.data(),
                       .sums_stride = kPanelWidth,
                       .prefetch_next = panel_.data()});
    return sums_;
  }

  // Each step's even and odd products are two chains from zero, whose total joins the sum.
  float by_manual(size_t row, size_t channel) const {
    float sum = 0;
    for (size_t first = 0; first < depth_; first += kNativeDepth) {
      std::array<float, 2> chains{};
      for (size_t k = first; k < first + kNativeDepth; ++k) {
        const float weight = weights_[(k / 2 * kPanelWidth + channel) * 2 + k % 2];
        chains[k % 2] = std::fma(x_[row * depth_ + k], weight, chains[k % 2]);
      }
      sum += chains[0] + chains[1];
    }
    return sum;
  }

 private:
  static std::vector<float> draw(size_t count, std::string_view name) {
    const RandomStream random(name);
    std::vector<float> values(count);
    for (size_t i = 0; i < count; ++i) {
      const auto size = static_cast<float>(1U << (random.bits(2 * i) % 12));
      values[i] =
          round_to(DType::kBf16, size * static_cast<float>(random.uniform(2 * i + 1) - 0.5));
    }
    return values;
  }

  std::vector<std::byte> encoded(const std::vector<float>& values, Encoding encoding) const {
    std::vector<std::byte> bytes(values.size() * size_of(encoding));
    kernels_.encode(values.data(), values.size(), 1, {bytes.data(), encoding});
    return bytes;
  }

  const Kernels& kernels_;
  size_t rows_;
  size_t depth_;
  std::vector<float> x_;
  std::vector<float> weights_;
  std::vector<std::byte> encoded_x_;
  std::vector<std::byte> panel_;
  std::vector<float> sums_;
};

double least_seconds_of(const Kernels& kernels) {
  TrialMatmul matmul(kernels, 128, 1024);
  double least = INFINITY;
  for (size_t round = 0; round < 10; ++round) {
    const Stopwatch stopwatch;
    matmul.run();
    least = std::min(least, stopwatch.seconds());
  }
  return least;
}

}  // namespace

std::string probe_rounding(const Kernels& native) {
  TrialMatmul matmul(native, 4, 3 * kNativeDepth);
  bool follows_manual = true;
  uint64_t digest = 0;
  for (size_t i = 0; const float sum : matmul.run()) {
    follows_manual = follows_manual && sum == matmul.by_manual(i / kPanelWidth, i % kPanelWidth);
    digest = RandomStream(digest).bits(std::bit_cast<uint32_t>(sum));
    ++i;
  }
  return follows_manual ? "amx" : fmt::format("amx {:016x}", digest);
}

double measure_speedup(const Kernels& native, const Kernels& portable) {
  return least_seconds_of(portable) / least_seconds_of(native);
}

}  // namespace isoline::backends::cpu
