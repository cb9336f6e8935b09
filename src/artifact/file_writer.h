#pragma once

#include <vector>

#include "artifact/checksum.h"
#include "artifact/manifest.h"
#include "base/file.h"

namespace isoline::artifact {

// Writes a file and takes its checksum, in whole pieces. A piece is a huge page, so the page cache
// can keep it as one.
class FileWriter {
 public:
  explicit FileWriter(std::unique_ptr<File> file) : file_(std::move(file)) {}

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const auto part = bytes.first(std::min(bytes.size(), kPieceBytes - pending_.size()));
      bytes = bytes.subspan(part.size());
      if (part.size() == kPieceBytes) {
        write_piece(part);
        continue;
      }
      pending_.insert(pending_.end(), part.begin(), part.end());
      if (pending_.size() == kPieceBytes) flush();
    }
    file_->start_sync();
  }

  FileRecord finish() {
    if (!pending_.empty()) flush();
    return {file_->size(), join_hashes(hashes_)};
  }

 private:
  void flush() {
    write_piece(pending_);
    pending_.clear();
  }

  void write_piece(std::span<const std::byte> piece) {
    hashes_.push_back(hash_piece(piece));
    file_->append({reinterpret_cast<const char*>(piece.data()), piece.size()});
  }

  std::unique_ptr<File> file_;
  std::vector<std::byte> pending_;
  std::vector<uint64_t> hashes_;
};

}  // namespace isoline::artifact
