#pragma once

#include "checkpoint/safetensors.h"

// Which files of a checkpoint hold its tensors.
namespace isoline::checkpoint {

inline constexpr const char* kSingleWeightFile = "model.safetensors";
inline constexpr const char* kWeightIndexFile = "model.safetensors.index.json";

enum class Contents : uint8_t { kWeights, kHeaders };

// A checkpoint folder. Weight files that were left on the hub are listed by the path they would
// have.
struct Folder {
  std::filesystem::path path;
  std::map<std::filesystem::path, HeaderSource> remote_files;
  std::optional<std::filesystem::path> gguf;    // If set, this file is the model,
  std::optional<std::filesystem::path> mmproj;  // and this one its vision tower.
};

// The distinct file names in a weight index, sorted.
std::vector<std::string> shards_listed_in(const std::filesystem::path& index);

// Whether model.safetensors, if there is one, replaces these shards. An index that does not mention
// it is left over from an earlier save.
bool single_file_replaces(const std::vector<std::string>& shards);

// The tensors of a checkpoint, sharded or not.
StoredTensors read_checkpoint_tensors(const Folder& checkpoint);

}  // namespace isoline::checkpoint
