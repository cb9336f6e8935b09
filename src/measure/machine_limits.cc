#include "measure/machine_limits.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/arithmetic.h"
#include "base/stopwatch.h"

namespace isoline::measure {
namespace {

constexpr size_t kPartBytes = size_t{1} << 20U;
constexpr double kSecondsPerProbe = 0.1;

// The rate of the fastest of several calls, each of which does `amount` of work.
template <typename Work>
double best_rate(double amount, const Work& work) {
  double best = 0;
  const Stopwatch total;
  while (total.seconds() < kSecondsPerProbe) {
    const Stopwatch once;
    work();
    best = std::max(best, amount / once.seconds());
  }
  return best;
}

}  // namespace

Arithmetic::Arithmetic(const graph::Graph& graph, const backends::Rounding& rounding)
    : operands(rounding.operands) {
  std::map<std::optional<checkpoint::Code>, size_t> weights;
  for (const graph::Node* node : graph::all_nodes(graph)) {
    const auto* linear = node->as<graph::Linear>();
    if (linear == nullptr || !node->layer) continue;
    const auto& format = linear->weight.quantization();
    const bool in_bytes =
        format && backends::quantizes_activations(format->code) && rounding.terms == 1;
    weights[in_bytes ? std::optional(format->code) : std::nullopt] +=
        linear->weight.rows() * linear->weight.columns();
  }
  integers =
      std::ranges::max_element(weights, {}, [](const auto& each) { return each.second; })->first;
}

std::string_view Arithmetic::name() const {
  if (!integers) return name_of(operands);
  return bits_of(*integers) == 8 ? "int8" : "int4 by int8";
}

LimitProbe::LimitProbe(const backends::cpu::Kernels& kernels, Arithmetic arithmetic, size_t bytes,
                       ThreadPool& pool)
    : kernels_(kernels),
      arithmetic_(arithmetic),
      pool_(pool),
      parts_(std::max(ceil_div(bytes, kPartBytes), pool.size())),
      memory_(parts_ * kPartBytes) {
  pool_.for_each(parts_, [&](size_t part, size_t /*thread*/) {
    std::memset(memory_.data() + part * kPartBytes, 1, kPartBytes);
  });
}

// Returns the number of operations.
size_t LimitProbe::multiply() const {
  constexpr size_t kRounds = 20'000;
  if (arithmetic_.integers) return kernels_.probe_integers(kRounds, *arithmetic_.integers);
  return kernels_.probe_arithmetic(kRounds, arithmetic_.operands == DType::kBf16
                                                ? kernels_.bf16_operands
                                                : backends::cpu::Encoding::kF32);
}

backends::Limits LimitProbe::measure() const {
  const size_t tasks = 32 * pool_.size();
  const auto flops = static_cast<double>(tasks * multiply());
  const auto read_rate = [&](bool in_quarters) {
    return best_rate(static_cast<double>(parts_ * kPartBytes), [&] {
      pool_.for_each(parts_, [&](size_t part, size_t /*thread*/) {
        kernels_.probe_memory(memory_.data() + part * kPartBytes, kPartBytes, in_quarters);
      });
    });
  };
  return {
      .bytes_per_second = std::max(read_rate(false), read_rate(true)),
      .flops = best_rate(
          flops,
          [&] { pool_.for_each(tasks, [&](size_t /*task*/, size_t /*thread*/) { multiply(); }); }),
  };
}

}  // namespace isoline::measure
