#include "base/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace isoline {
MappedFile::MappedFile(std::filesystem::path path)
    : file_(std::move(path)), modified_(file_.modified()) {
  const size_t size = file_.size();
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (start == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    fail("cannot map {}: {}", file_.path().string(), cause);
  }
  // Where the file system can, it then reads the file into huge pages.
  ::madvise(start, size, MADV_HUGEPAGE);
  bytes_ = {static_cast<const std::byte*>(start), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::check_unchanged() const {
  if (file_.modified() != modified_) fail("{} has been written to while in use", path().string());
}

}  // namespace isoline
