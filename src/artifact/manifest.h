#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"

// Compiled models on disk. docs/compiled-models.md describes the format.
namespace isoline::artifact {

// The first release that reads each format. A model is written in the oldest that can hold it.
inline constexpr std::array kFirstReleases{"0.1.0", "0.2.0", "0.2.0"};

struct FileRecord {
  size_t bytes;
  std::string checksum;

  bool operator==(const FileRecord&) const = default;
};
using FileRecords = std::map<std::string, FileRecord>;

// What was fixed in making the weights.
struct Origin {
  std::string weights;       // Identifies the checkpoint's tensors.
  std::string quantization;  // As the flags asked for it; or empty.
  DType dtype = DType::kBf16;
  bool rounded = false;  // Whether some matrix lost bits to `dtype`.
  bool pooling = false;
};

// From a run that had just passed the self-check.
struct Results {
  std::string fingerprint;  // The results hold only under the same fingerprint.
  std::string logits;
  double perplexity;  // Zero if there is none.
};

struct Manifest {
  // None if the folder has no manifest. Fails if it is damaged, or of a newer format.
  static std::optional<Manifest> read(const std::filesystem::path& folder);
  std::string text() const;

  std::string release;
  Origin origin;
  std::map<std::string, std::string> defaults;  // By flag.
  std::vector<std::string> adapters;            // Names. Each is in the folder of its index.
  FileRecords files;
  std::optional<Results> results;
  size_t format = 1;

  const char* needs_release() const { return kFirstReleases.at(format - 1); }
};

std::string adapter_folder(size_t index);

}  // namespace isoline::artifact
