#pragma once

#include <cstdint>

#include "base/file.h"

namespace isoline {

// A file's pages in the page cache, which all processes that map it share. If one of them cannot be
// read, the process gets SIGBUS.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::filesystem::path& path() const { return file_.path(); }
  std::span<const std::byte> bytes() const { return bytes_; }

  // Fails if the file has been written to since it was mapped. Renaming or deleting it is harmless.
  void check_unchanged() const;

 private:
  File file_;
  int64_t modified_;
  std::span<const std::byte> bytes_;
};

}  // namespace isoline
