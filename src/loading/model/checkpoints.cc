#include "loading/model/checkpoints.h"

#include "artifact/compiled_model.h"
#include "base/machine.h"
#include "base/topology.h"
#include "checkpoint/file_names.h"
#include "gguf/checkpoint.h"
#include "loading/model/model_config.h"
#include "loading/model/quantization_choice.h"

namespace isoline::loading {
namespace {

using checkpoint::Checkpoint;
using checkpoint::QuantConfig;
using checkpoint::WeightStore;

// Another's settings, with random weights.
class DummyCheckpoint final : public Checkpoint {
 public:
  explicit DummyCheckpoint(std::shared_ptr<const Checkpoint> real) : real_(std::move(real)) {}

  const Files& files() const override { return real_->files(); }
  WeightStore weights(const JsonFields& config, const QuantConfig& quant_config) const override {
    return WeightStore::dummy(declared_dtype(config), quant_config);
  }
  std::optional<std::string> known_identity() const override { return kDummyIdentity; }

 private:
  std::shared_ptr<const Checkpoint> real_;
};

class CompiledCheckpoint final : public Checkpoint {
 public:
  CompiledCheckpoint(const std::filesystem::path& folder, const artifact::Manifest& manifest,
                     const Options& options, checkpoint::Contents contents)
      : files_(folder), identity_(manifest.origin.weights) {
    check_origin(manifest.origin, options);
    ThreadPool pool(options.threads.value_or(usable_cores()));
    // The kernel places mapped pages as it likes, so only a copy can be on each rank's own node.
    const bool maps =
        options.map_weights ? *options.map_weights : count_nodes(cores_of_machine()) <= 1;
    catalog_ = artifact::CompiledModel(folder, manifest, contents, pool).catalog(maps);
  }

  const Files& files() const override { return files_; }
  WeightStore weights(const JsonFields& /*config*/, const QuantConfig& /*quant*/) const override {
    return WeightStore::of(catalog_, files_.path_of(checkpoint::kLayoutsFile));
  }
  std::optional<std::string> known_identity() const override { return identity_; }

 private:
  static void check_origin(const artifact::Origin& origin, const Options& options) {
    if (origin.rounded && options.dtype.value_or(origin.dtype) != origin.dtype) {
      fail("{} was rounded to {} when it was compiled, so it cannot give the checkpoint's {}",
           options.model, name_of(origin.dtype), name_of(*options.dtype));
    }
    const std::string asked = quantization_asked(options);
    if (!origin.quantization.empty() && !asked.empty() && asked != origin.quantization) {
      fail("{} was compiled with the quantization {}, and {} is asked for", options.model,
           origin.quantization, asked);
    }
  }

  FolderFiles files_;
  std::string identity_;
  checkpoint::Catalog catalog_;
};

}  // namespace

std::shared_ptr<const Checkpoint> open_checkpoint(checkpoint::Folder folder,
                                                  const std::optional<artifact::Manifest>& compiled,
                                                  const Options& options,
                                                  checkpoint::Contents contents) {
  if (compiled) {
    return std::make_shared<CompiledCheckpoint>(folder.path, *compiled, options, contents);
  }
  const std::shared_ptr<const Checkpoint> stored =
      folder.gguf
          ? gguf::open(folder, contents)
          : std::make_shared<checkpoint::SafetensorsCheckpoint>(std::move(folder), contents);
  return options.dummy_weights ? std::make_shared<DummyCheckpoint>(stored) : stored;
}

}  // namespace isoline::loading
