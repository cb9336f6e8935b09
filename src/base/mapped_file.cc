#include "base/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>

#include "base/error.h"

namespace isoline {
namespace {

void report_lost_page(int /*signal*/) {
  constexpr std::string_view kMessage =
      "ERROR a mapped file of weights has been truncated, or its disk has failed\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(1);
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path)
    : file_(std::move(path)), modified_(file_.modified()) {
  const size_t size = file_.size();
  if (size == 0) return;
  std::signal(SIGBUS, report_lost_page);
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
