#pragma once

#include "base/files.h"
#include "base/lazy.h"
#include "checkpoint/weight_store.h"

namespace isoline::checkpoint {

// A model as it is stored, in any format.
class Checkpoint {
 public:
  Checkpoint() = default;
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  virtual ~Checkpoint() = default;

  // Its config, tokenizer, chat template and other settings.
  virtual const Files& files() const = 0;
  // `config` is its own, with the user's overrides.
  virtual WeightStore weights(const JsonFields& config, const QuantConfig& quant_config) const = 0;

  // What identifies the weights, if that is known without reading them. Else the tensors do.
  virtual std::optional<std::string> known_identity() const { return std::nullopt; }
  virtual StoredTensors tensors() const { return {}; }
  // What `--dtype auto` means, if that is not simply the type of its matrices.
  virtual std::optional<DType> dtype() const { return std::nullopt; }
};

// A folder as transformers saves it.
class SafetensorsCheckpoint final : public Checkpoint {
 public:
  SafetensorsCheckpoint(Folder folder, Contents contents)
      : folder_(std::move(folder)), files_(folder_.path), contents_(contents) {}

  const Files& files() const override { return files_; }
  WeightStore weights(const JsonFields& /*config*/,
                      const QuantConfig& quant_config) const override {
    return WeightStore::open(folder_, tensors(), quant_config, contents_);
  }
  StoredTensors tensors() const override { return tensors_.get(); }

 private:
  Folder folder_;
  FolderFiles files_;
  Contents contents_;
  // Opened once, so that a digest is of the weights that were loaded, even if files are replaced.
  Lazy<StoredTensors> tensors_{[this] { return read_checkpoint_tensors(folder_); }};
};

}  // namespace isoline::checkpoint
