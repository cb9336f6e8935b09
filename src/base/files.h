#pragma once

#include <filesystem>
#include <string>

#include "base/json_fields.h"

namespace isoline {

// A model's small files, such as config.json, by the names that transformers gives them. A format
// that stores their contents otherwise presents them under the same names.
class Files {
 public:
  explicit Files(std::filesystem::path location) : location_(std::move(location)) {}
  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;
  virtual ~Files() = default;

  virtual bool has(const std::string& name) const = 0;
  virtual std::string read_text(const std::string& name) const = 0;  // See read_text_file.
  virtual std::string read_bytes(const std::string& name) const = 0;

  JsonFields read_json(const std::string& name) const;
  JsonFields read_json_if_present(const std::string& name) const;  // Else an empty object.

  // For messages.
  const std::filesystem::path& location() const { return location_; }
  std::string path_of(const std::string& name) const { return location_ / name; }

 private:
  std::filesystem::path location_;
};

class FolderFiles final : public Files {
 public:
  using Files::Files;

  bool has(const std::string& name) const override;
  std::string read_text(const std::string& name) const override;
  std::string read_bytes(const std::string& name) const override;
};

}  // namespace isoline
