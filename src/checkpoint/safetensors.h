#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/file.h"

namespace isoline::checkpoint {

using Shape = std::vector<size_t>;

// Such as "[1024, 3072]".
std::string to_string(const Shape& shape);

// Where a tensor's row-major bytes lie.
struct StoredTensor {
  std::shared_ptr<const File> file;
  size_t offset = 0;
  size_t bytes = 0;
  std::string type;  // As the header spells it: "BF16", "I64".
  Shape shape;

  // None for a type that is not one of the three plain float formats.
  std::optional<DType> float_type() const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// Reads and checks the header: the tensors must tile the rest of the file exactly.
StoredTensors read_safetensors(const std::filesystem::path& path);

inline constexpr const char* kSingleWeightFile = "model.safetensors";
inline constexpr const char* kWeightIndexFile = "model.safetensors.index.json";

// The distinct file names in a weight index, sorted.
std::vector<std::string> shards_listed_in(const std::filesystem::path& index);

// The tensors of a checkpoint folder, sharded or not.
StoredTensors read_checkpoint_tensors(const std::filesystem::path& folder);

}  // namespace isoline::checkpoint
