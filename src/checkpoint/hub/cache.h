#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/client.h"

namespace isoline::hub {

// One repository's part of the cache that huggingface_hub keeps, with the same layout and locks.
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path snapshot(const std::string& commit) const;

  // The commit that `revision` named when it was last fetched.
  std::optional<std::string> recall(const std::string& revision) const;
  void remember(const std::string& revision, const std::string& commit) const;

  // All the files of a commit, fetched or not. Empty unless they were remembered.
  std::vector<std::string> recall_files(const std::string& commit) const;
  void remember_files(const Listing& listing) const;

  // Makes `file` appear in the snapshot, whole and verified, unless it is there already. An
  // interrupted download is resumed.
  void fetch(const Client& client, const std::string& commit, const std::string& file) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace isoline::hub
