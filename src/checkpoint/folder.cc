#include "checkpoint/folder.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/file_names.h"

namespace isoline::checkpoint {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void explain_missing_weights(const fs::path& folder) {
  if (has_neuron_artifacts(folder)) {
    fail(
        "{} holds Neuron's own compiled artifacts, which have no weights that isoline can read; "
        "name the checkpoint that they were compiled from",
        folder.string());
  }
  if (fs::exists(folder / kLayoutsFile)) {
    fail("{} is damaged: it is missing", (folder / kManifestFile).string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path extension = entry.path().extension();
    if (extension == ".safetensors") {
      fail("{} has no {} to go with {}", folder.string(), kWeightIndexFile,
           entry.path().filename().string());
    }
  }
  fail("{} has neither {} nor {}; weights in other formats (.bin, .pth) are not read",
       folder.string(), kSingleWeightFile, kWeightIndexFile);
}

}  // namespace

std::vector<std::string> shards_listed_in(const fs::path& index) {
  const auto weight_map = JsonFields::read(index).require<JsonFields>("weight_map");
  std::set<std::string> shards;
  for (const auto& [name, value] : weight_map.json().items()) {
    const auto shard = weight_map.convert<std::string>(value, name);
    const fs::path normal = fs::path(shard).lexically_normal();
    if (normal.empty() || normal.is_absolute() || *normal.begin() == "..") {
      weight_map.reject(name, fmt::format("points outside the checkpoint, to '{}'", shard));
    }
    shards.insert(shard);
  }
  return {shards.begin(), shards.end()};
}

bool single_file_replaces(const std::vector<std::string>& shards) {
  return std::ranges::count(shards, kSingleWeightFile) == 0;
}

StoredTensors read_checkpoint_tensors(const Folder& checkpoint) {
  const fs::path& folder = checkpoint.path;
  const auto read = [&checkpoint](const fs::path& path) {
    const auto found = checkpoint.remote_files.find(path);
    return found != checkpoint.remote_files.end() ? read_tensors(path, found->second)
                                                  : read_safetensors(path);
  };
  const fs::path index = folder / kWeightIndexFile;
  const fs::path single = folder / kSingleWeightFile;
  const bool has_single =
      checkpoint.remote_files.contains(single) || fs::exists(fs::symlink_status(single));
  if (!fs::exists(index)) {
    if (!has_single) explain_missing_weights(folder);
    return read(single);
  }
  const std::vector<std::string> shards = shards_listed_in(index);
  if (has_single && single_file_replaces(shards)) return read(single);

  StoredTensors tensors;
  for (const std::string& shard : shards) {
    StoredTensors part = read(folder / shard);
    tensors.merge(part);
    if (!part.empty()) {
      const std::string& name = part.begin()->first;
      fail("tensor {} is in both {} and {}", name, tensors[name].path, shard);
    }
  }
  const auto weight_map = JsonFields::read(index).require<JsonFields>("weight_map");
  for (const auto& [name, shard] : weight_map.json().items()) {
    if (!tensors.contains(name)) {
      fail("{} places tensor {} in {}, which does not hold it", index.string(), name,
           shard.get<std::string>());
    }
  }
  return tensors;
}

}  // namespace isoline::checkpoint
