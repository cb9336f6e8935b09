#include "backends/cuda/backend.h"

#include <bit>

#include "backends/cuda/device_adapter.h"
#include "backends/cuda/probes.h"
#include "backends/cuda/rank_exchange.h"
#include "backends/cuda/step_launcher.h"
#include "backends/cuda/variant_check.h"
#include "base/log.h"

namespace isoline::backends::cuda {
namespace {

// A longer step keeps the GPU busy for longer than it takes to launch its kernels one by one.
constexpr size_t kMostTokensInAGraph = 256;
constexpr size_t kMostGraphs = 256;
constexpr size_t kMostTilesInAGraph = 2048;  // Blocks go round until they have taken all.

Program count(const graph::Graph& graph, const BackendOptions& options, bool is_portable) {
  ThreadPool idle(1);
  return {graph, options, is_portable, {idle}};
}

std::shared_ptr<MatrixStore> matrices_on(Gpu& gpu, const Settings& settings,
                                         const std::string& role) {
  const auto make = [&] { return std::make_shared<MatrixStore>(&gpu); };
  if (!settings.shared_weights) return make();
  return settings.shared_weights->get(fmt::format("{} {}", role, static_cast<void*>(&gpu)), make);
}

class CudaBackend final : public Backend, Runner {
 public:
  CudaBackend(const graph::Graph& graph, const BackendOptions& options, const Settings& settings,
              ThreadPool& pool, Gpu& gpu, collective::Link* link)
      : settings_(settings),
        stream_(gpu, settings.on_fault),
        transfers_(gpu, settings.on_fault),
        side_{Stream(gpu, settings.on_fault)},
        ranks_(link != nullptr
                   ? std::make_unique<RankExchange>(stream_, *link, options.ranks, settings_)
                   : nullptr),
        program_(graph, options, settings.is_portable,
                 {pool, &stream_, count(graph, options, settings.is_portable).scratch_bytes(),
                  ranks_.get(),
                  matrices_on(gpu, settings, options.role(link != nullptr ? link->rank() : 0))}),
        steps_(program_),
        sampler_(stream_, {.logits = program_.rows_of(program_.graph().logits),
                           .vocabulary_size = u32(logits_width()),
                           .adjusted = program_.sampler_memory(),
                           .tokens = program_.sampled_tokens()}) {
    for (size_t i = 0; i < program_.groups().size(); ++i) {
      settings_.uses_graphs &= !program_.launchers(i).needs_host;
    }
    settings_.uses_wgmma &= gpu.has_wgmma() && program_.precision().uses_mma;
    if (const graph::Node* node =
            settings_.uses_wgmma ? find_wgmma_mismatch(program_, steps_) : nullptr) {
      log::warning(
          "wgmma gives other bits than mma.sync on the {}, at {}; isoline will use only mma.sync, "
          "which is slower",
          gpu.name(), node->name);
      settings_.uses_wgmma = false;
    }
    stream_.wait();
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override { stream_.drain(); }

  MatrixView run(const Step& step, const Observer& observer) override {
    if (observer) {
      const Bucket bucket = begin(step);
      const std::vector<bool> adapted = adapted_groups(bucket);
      for (size_t i = 0; i < program_.groups().size(); ++i) {
        for (const Launcher& launch : program_.launchers(i).choose(adapted[i])) {
          launch(stream_, bucket);
        }
        stream_.wait();
        observer({program_.graph(), program_.groups()[i], "cuda",
                  [&](graph::ValueId id) { return read(id, step); }});
      }
    } else {
      submit(step);
    }
    logits_ = read(program_.graph().logits, step);
    return logits_.view();
  }

  Runner* runner() override { return this; }
  Matrix hidden(const Step& step) const override { return read(*program_.graph().hidden, step); }

  std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& adapter) const override {
    if (program_.options().adapter_rank == 0) fail("the CUDA backend was not made for adapters");
    return std::make_shared<DeviceAdapter>(program_, adapter);
  }

  size_t block_bytes() const override { return program_.block_bytes(); }
  void export_block(BlockId block, std::span<std::byte> out) const override {
    transfers_.download(out, program_.block_at(block));
    transfers_.wait();
  }
  void import_block(BlockId block, std::span<const std::byte> bytes) override {
    transfers_.upload(program_.block_at(block), bytes);
    transfers_.wait();
  }

  // A shard can neither sample nor run a step alone.
  void check_kernel_variants() override {
    check_tiles(program_, steps_);
    check_split_decoding(program_, steps_, settings_.uses_wgmma);
    if (ranks_) return;
    check_sampler(program_, sampler_);
    check_overlapped_launches(*this, program_.options().capacity);
  }

  std::optional<Limits> measure_limits() override {
    return measure_gpu(stream_, settings_.uses_wgmma);
  }

  Rounding rounding() const override {
    Rounding result = program_.precision().rounding;
    if (program_.precision().uses_mma) result.arithmetic = settings_.arithmetic;
    return result;
  }

  std::string describe() const override {
    const std::string arithmetic = rounding().arithmetic;
    return fmt::format(
        "cuda, {}{}, {}", stream_.gpu().name(), settings_.uses_wgmma ? " with wgmma" : "",
        arithmetic.empty() ? "portable numerics" : "native numerics of " + arithmetic);
  }

 private:
  void submit(const Step& step) override {
    Bucket bucket = begin(step);
    if (bucket.tokens == 0) return;
    const std::vector<bool> adapted = adapted_groups(bucket);
    const bool replaces = std::ranges::any_of(bucket.adapters[0], [](const AdapterRun& run) {
      return run.adapter != nullptr && run.adapter->replaces_matrices();
    });
    if (!settings_.uses_graphs || bucket.tokens > kMostTokensInAGraph || replaces) {
      return launch_step(program_, bucket, adapted, nullptr);
    }

    // The grids are those of the next powers of two, so a few graphs serve all steps.
    std::vector<size_t> sizes{bucket.only_decodes ? 1U : 0U};
    for (size_t* size : {&bucket.tokens, &bucket.outputs, &bucket.chunks, bucket.lora_spans.data(),
                         &bucket.lora_spans[1]}) {
      if (*size > 0) *size = std::bit_ceil(*size);
      sizes.push_back(*size);
    }
    for (size_t& tiles : bucket.tiles) {
      if (tiles > 0) tiles = std::clamp<size_t>(std::bit_ceil(tiles), 4, kMostTilesInAGraph);
      sizes.push_back(tiles);
    }
    if (std::exchange(graphs_step_, bucket.step) != bucket.step || graphs_.size() == kMostGraphs) {
      graphs_.clear();
    }
    Graph& graph = graphs_[{sizes, adapted}];
    if (!graph) {
      const SideStream* side = settings_.uses_side_stream ? &side_ : nullptr;
      graph = stream_.capture([&] { launch_step(program_, bucket, adapted, side); });
    }
    stream_.launch(graph);
  }

  void sample(std::vector<SampleSpec> specs) override { sampler_.start(std::move(specs)); }
  std::vector<Sample> collect() override { return sampler_.collect(); }

  Bucket begin(const Step& step) {
    if (ranks_) ranks_->connect();
    for (const auto [from, to] : step.copies) {
      if (from == to) continue;
      stream_.copy_from(stream_.gpu(), program_.block_at(to), program_.block_at(from),
                        program_.block_bytes());
    }
    Bucket bucket = steps_.upload(step);
    bucket.variant = settings_.variant;
    bucket.uses_wgmma = settings_.uses_wgmma;
    return bucket;
  }

  std::vector<bool> adapted_groups(const Bucket& bucket) const {
    std::vector<bool> adapted(program_.groups().size());
    for (const auto& [rows, adapter] : bucket.adapters[0]) {
      for (size_t i = 0; i < adapted.size() && adapter != nullptr; ++i) {
        if (adapter->changes(i) && !program_.launchers(i).adapted.empty()) adapted[i] = true;
      }
    }
    return adapted;
  }

  Matrix read(graph::ValueId id, const Step& step) const {
    const bool has_all = program_.graph().values[id].axis == graph::Axis::kTokens;
    return read_value(program_, id, has_all ? step.tokens.size() : step.outputs.size());
  }
  size_t logits_width() const { return program_.graph().values[program_.graph().logits].width; }

  Settings settings_;
  Stream stream_;
  Stream transfers_;  // For cache blocks, beside the steps.
  SideStream side_;
  std::unique_ptr<RankExchange> ranks_;
  Program program_;
  StepBuffer steps_;
  DeviceSampler sampler_;
  std::map<std::pair<std::vector<size_t>, std::vector<bool>>, Graph> graphs_;
  const StepHeader* graphs_step_ = nullptr;  // The buffer that they read, which moves as it grows.
  Matrix logits_;
};

}  // namespace

Footprint footprint(const graph::Graph& graph, const BackendOptions& options, bool is_portable) {
  return count(graph, options, is_portable).footprint();
}

std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                      const Settings& settings, ThreadPool& pool, Gpu& gpu,
                                      collective::Link* link) {
  return std::make_unique<CudaBackend>(graph, options, settings, pool, gpu, link);
}

}  // namespace isoline::backends::cuda
