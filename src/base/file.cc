#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace isoline {
namespace {

struct stat status_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) == 0) return status;
  const std::string cause = std::generic_category().message(errno);
  fail("cannot examine {}: {}", file.path().string(), cause);
}

}  // namespace

File::File(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      // O_NONBLOCK keeps a FIFO from hanging the open.
      descriptor_(::open(
          path_.c_str(),
          O_CLOEXEC | O_NONBLOCK | (mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT | O_APPEND),
          0666)) {
  if (descriptor_ < 0) fail_to("open");
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail("{} is not a regular file", path_.string());
  }
}

File::~File() { ::close(descriptor_); }

size_t File::size() const { return static_cast<size_t>(status_of(*this).st_size); }

int64_t File::modified() const {
  const timespec time = status_of(*this).st_mtim;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

bool File::is_deleted() const {
  struct stat named{};
  return ::stat(path_.c_str(), &named) != 0 || named.st_ino != status_of(*this).st_ino;
}

void File::read(size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read");
    if (count == 0) fail("{} is truncated: it ends before byte {}", path_.string(), offset + 1);
    offset += count;
    out = out.subspan(count);
  }
}

void File::evict(size_t offset, size_t bytes) const {
  if (bytes == 0) return;  // That would mean all the rest.
  ::posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes),
                  POSIX_FADV_DONTNEED);
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write");
    bytes.remove_prefix(count);
  }
}

void File::clear() {
  if (::ftruncate(descriptor_, 0) != 0) fail_to("truncate");
}

void File::sync() {
  if (::fdatasync(descriptor_) != 0) fail_to("write");
}

void File::start_sync() const { ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

bool File::try_lock() {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail_to("lock");
  return false;
}

void File::lock() {
  while (::flock(descriptor_, LOCK_EX) != 0) {
    if (errno != EINTR) fail_to("lock");
  }
}

void File::fail_to(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path_.string(), cause);
}

bool is_utf16(std::string_view text) {
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
}

std::string read_text_file(const std::filesystem::path& path) {
  const File file(path);
  const size_t size = file.size();
  if (size > kMaxTextFileBytes) {
    fail("{} has {} bytes; the limit is {}", path.string(), size, kMaxTextFileBytes);
  }
  std::string text(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  if (is_utf16(text)) fail("{} is saved as UTF-16; save it as UTF-8", path.string());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path draft = fmt::format("{}.{}.tmp", path.string(), ::gettid());
  try {
    File file(draft, File::Mode::kAppend);
    file.clear();
    file.append(contents);
    file.sync();
    std::error_code error;
    std::filesystem::rename(draft, path, error);
    if (error) fail("cannot write {}: {}", path.string(), error.message());
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
    throw;
  }
}

}  // namespace isoline
