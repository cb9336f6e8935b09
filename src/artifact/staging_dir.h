#pragma once

#include <memory>

#include "artifact/manifest.h"
#include "base/file.h"

namespace isoline::artifact {

inline constexpr const char* kCardFile = "README.md";

// Why a compiled model may not be written there, if it may not: the folder holds something else.
std::optional<std::string> why_not_ours(const std::filesystem::path& folder);

// A compiled model being written, out of sight. Its target stays as it was until `commit`.
class StagingDir {
 public:
  // Waits for any other compiler of that folder, and clears what an interrupted one left.
  explicit StagingDir(const std::filesystem::path& target);
  StagingDir(const StagingDir&) = delete;
  StagingDir& operator=(const StagingDir&) = delete;
  ~StagingDir();

  const std::filesystem::path& folder() const { return folder_; }
  // Replaces any of that name.
  std::unique_ptr<File> create(const std::string& name) const;
  void commit();

 private:
  void move_files() const;

  std::filesystem::path target_;
  std::filesystem::path work_dir_;  // Holds the lock and the folder.
  std::filesystem::path folder_;
  std::unique_ptr<File> lock_;
};

}  // namespace isoline::artifact
