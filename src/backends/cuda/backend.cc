#include "backends/cuda/backend.h"

#include <bit>

#include "backends/cuda/device_sampler.h"
#include "backends/cuda/probes.h"
#include "backends/cuda/step_buffer.h"
#include "backends/cuda/variant_check.h"

namespace isoline::backends::cuda {
namespace {

// A longer step keeps the GPU busy for longer than it takes to launch its kernels one by one.
constexpr size_t kMostTokensInAGraph = 256;

Program count(const graph::Graph& graph, const BackendOptions& options, bool is_portable) {
  if (options.adapter_rank > 0) refuse("LoRA adapters");
  ThreadPool idle(1);
  return {graph, Precision(options, is_portable), options.capacity, nullptr, 0, idle};
}

class CudaBackend final : public Backend, Runner {
 public:
  CudaBackend(const graph::Graph& graph, const BackendOptions& options, const Settings& settings,
              ThreadPool& pool)
      : settings_(settings),
        stream_(Gpu::get(), settings.on_fault),
        program_(graph, Precision(options, settings.is_portable), options.capacity, &stream_,
                 count(graph, options, settings.is_portable).scratch_bytes(), pool),
        steps_(program_, stream_),
        sampler_(stream_, {.logits = program_.rows_of(program_.graph().logits),
                           .vocabulary_size = u32(logits_width()),
                           .adjusted = program_.sampler_memory(),
                           .tokens = program_.sampled_tokens()}) {
    stream_.wait();
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override { stream_.drain(); }

  MatrixView run(const Step& step, const Observer& observer) override {
    const auto read = [&](graph::ValueId id) {
      const bool has_all = program_.graph().values[id].axis == graph::Axis::kTokens;
      return read_value(program_, stream_, id, has_all ? step.tokens.size() : step.outputs.size());
    };
    if (observer) {
      const Bucket bucket = begin(step);
      for (size_t i = 0; i < program_.groups().size(); ++i) {
        launch_group(i, bucket);
        stream_.wait();
        observer({program_.graph(), program_.groups()[i], "cuda", read});
      }
    } else {
      submit(step);
    }
    logits_ = read(program_.graph().logits);
    return logits_.view();
  }

  Runner* runner() override { return this; }
  void check_kernel_variants() override {
    check_tiles(program_, steps_, stream_);
    check_split_decoding(program_, steps_, stream_);
    check_sampler(program_, sampler_, stream_);
  }
  std::optional<Limits> measure_limits() override { return measure_gpu(stream_); }

  Rounding rounding() const override {
    Rounding result = program_.precision().rounding;
    if (program_.precision().uses_mma) result.arithmetic = settings_.arithmetic;
    return result;
  }

  std::string describe() const override {
    const std::string arithmetic = rounding().arithmetic;
    return fmt::format(
        "cuda, {}, {}", stream_.gpu().name(),
        arithmetic.empty() ? "portable numerics" : "native numerics of " + arithmetic);
  }

 private:
  void submit(const Step& step) override {
    const Bucket exact = begin(step);
    if (exact.tokens == 0) return;
    if (!settings_.uses_graphs || exact.tokens > kMostTokensInAGraph) return launch_all(exact);
    // The grids are those of the next powers of two, so a few graphs serve all steps.
    const auto up = [](size_t size) { return size == 0 ? 0 : std::bit_ceil(size); };
    Bucket bucket = exact;
    bucket.tokens = up(exact.tokens);
    bucket.outputs = up(exact.outputs);
    bucket.tiles = std::max(4 * bucket.tokens, stream_.gpu().shape().multiprocessors / 4);
    bucket.merges = exact.merges == 0 ? 0 : bucket.tokens;
    if (std::exchange(graphs_step_, exact.step) != exact.step) graphs_.clear();
    Graph& graph = graphs_[{bucket.tokens, bucket.outputs, bucket.merges}];
    if (!graph) graph = stream_.capture([&] { launch_all(bucket); });
    stream_.launch(graph);
  }

  void sample(std::vector<SampleSpec> specs) override { sampler_.start(std::move(specs)); }
  std::vector<Sample> collect() override { return sampler_.collect(); }

  Bucket begin(const Step& step) {
    for (const auto [from, to] : step.copies) {
      if (from == to) continue;
      stream_.copy(program_.block_at(to), program_.block_at(from), program_.block_bytes());
    }
    Bucket bucket = steps_.upload(step);
    bucket.variant = settings_.variant;
    return bucket;
  }

  void launch_group(size_t group, const Bucket& bucket) const {
    for (const Launcher& launch : program_.launchers(group).launchers) launch(stream_, bucket);
  }
  void launch_all(const Bucket& bucket) const {
    for (size_t i = 0; i < program_.groups().size(); ++i) launch_group(i, bucket);
  }
  size_t logits_width() const { return program_.graph().values[program_.graph().logits].width; }

  Settings settings_;
  Stream stream_;
  Program program_;
  StepBuffer steps_;
  DeviceSampler sampler_;
  std::map<std::array<size_t, 3>, Graph> graphs_;
  const StepHeader* graphs_step_ = nullptr;  // The buffer that they read, which moves as it grows.
  Matrix logits_;
};

}  // namespace

Footprint footprint(const graph::Graph& graph, const BackendOptions& options, bool is_portable) {
  return count(graph, options, is_portable).footprint();
}

std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                      const Settings& settings, ThreadPool& pool) {
  return std::make_unique<CudaBackend>(graph, options, settings, pool);
}

}  // namespace isoline::backends::cuda
