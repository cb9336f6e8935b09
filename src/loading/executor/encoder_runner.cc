#include "loading/executor/encoder_runner.h"

#include <algorithm>
#include <cmath>

#include "backends/interface/patch_step.h"
#include "verify/op_check.h"

namespace isoline::loading {

EncoderRunner::EncoderRunner(const ModelSource& source, const Options& options,
                             const backends::Capacity& capacity, const Ranks& ranks)
    : encoder_(*source.model.encoder),
      read_patch_(encoder_.load_patch_reader()),
      capacity_(capacity),
      pool_(ranks.threads()),
      backend_(ranks.load(encoder_.graph, ranks.placement().encoder_layout(),
                          encoder_options(source, options, capacity), pool_)) {}

Matrix EncoderRunner::encode(const media::EncoderInput& encoder_input,
                             const backends::LoadedAdapter* adapter,
                             const std::function<void()>& go_on) {
  const std::lock_guard lock(mutex_);
  backends::PatchStep patches(encoder_.graph, encoder_input.grid.height, encoder_input.grid.width,
                              adapter);
  const backends::Step& step = patches.step();
  pool_.for_each(step.tokens.size(), [&](size_t patch, size_t /*thread*/) {
    const auto [time, row, column] = step.coordinates[patch];
    read_patch_(encoder_input, row, column, patches.features(patch));
  });

  const MatrixView rows =
      backend_->run_watched(step, [&](const backends::Trace& /*trace*/) { go_on(); });
  Matrix result(rows.rows, rows.columns);
  for (size_t row = 0; row < rows.rows; ++row)
    std::ranges::copy(rows.row(row), result.row(row).begin());
  return result;
}

size_t EncoderRunner::check(verify::Depth depth, const graph::Adapter* adapter,
                            const backends::LoadedAdapter* loaded) {
  const std::lock_guard lock(mutex_);
  const auto check_in = [&](std::optional<size_t> bucket, size_t tokens, const std::string& where) {
    backends::PatchStep patches(encoder_.graph, 1, std::min(tokens, max_tokens()), loaded);
    patches.fill_at_random();
    patches.use_bucket(bucket);
    verify::OpCheck ops(backend_->rounding(), depth, pool_, adapter);
    backend_->run(patches.step(), [&](const backends::Trace& trace) {
      if (const auto fault = ops.check(trace, patches.step()))
        fail("self-check failed {}at {}", where, *fault);
    });
    return ops.values_compared();
  };
  size_t compared = check_in(std::nullopt, 2, "");
  const std::vector<std::string> buckets = backend_->buckets();
  for (size_t i = 0; i < buckets.size() && adapter == nullptr; ++i) {
    compared += check_in(i, 1, "in the tower's program for " + buckets[i] + ", ");
  }
  return compared;
}

}  // namespace isoline::loading
