#include "measure/machine_limits.h"

#include <algorithm>
#include <cstring>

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

LimitProbe::LimitProbe(const backends::cpu::Kernels& kernels, DType operands, size_t bytes,
                       ThreadPool& pool)
    : kernels_(kernels),
      operands_(operands == DType::kBf16 ? kernels.bf16_operands : backends::cpu::Encoding::kF32),
      pool_(pool),
      parts_(std::max(ceil_div(bytes, kPartBytes), pool.size())),
      memory_(parts_ * kPartBytes) {
  pool_.for_each(parts_, [&](size_t part, size_t /*thread*/) {
    std::memset(memory_.data() + part * kPartBytes, 1, kPartBytes);
  });
}

MachineLimits LimitProbe::measure() const {
  constexpr size_t kRounds = 20'000;
  const size_t tasks = 32 * pool_.size();
  const auto flops = static_cast<double>(tasks * kernels_.probe_arithmetic(kRounds, operands_));
  return {
      .bytes_per_second = best_rate(static_cast<double>(parts_ * kPartBytes),
                                    [&] {
                                      pool_.for_each(parts_, [&](size_t part, size_t /*thread*/) {
                                        kernels_.probe_memory(memory_.data() + part * kPartBytes,
                                                              kPartBytes);
                                      });
                                    }),
      .flops = best_rate(flops,
                         [&] {
                           pool_.for_each(tasks, [&](size_t /*task*/, size_t /*thread*/) {
                             kernels_.probe_arithmetic(kRounds, operands_);
                           });
                         }),
  };
}

}  // namespace isoline::measure
