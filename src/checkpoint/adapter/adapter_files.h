#pragma once

#include "base/digest.h"
#include "checkpoint/adapter/held_tensor.h"
#include "checkpoint/adapter/peft_config.h"

namespace isoline::checkpoint {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightFile = "adapter_model.safetensors";
inline constexpr const char* kAdapterPickleFile = "adapter_model.bin";

// A PEFT adapter on disk. Its file stays open, so it can be read again after it has been deleted.
class AdapterFiles {
 public:
  explicit AdapterFiles(const std::filesystem::path& folder);

  struct Contents {
    HeldTensors tensors;  // All finite.
    Digest digest;        // Of the tensors and the config.
  };

  const PeftConfig& config() const { return config_; }
  Contents read() const;

 private:
  JsonFields fields_;
  PeftConfig config_;
  StoredTensors stored_;
  std::shared_ptr<const File> pickle_;  // In place of those.
};

}  // namespace isoline::checkpoint
