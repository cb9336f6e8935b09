#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace isoline {

// An open regular file. Every failure throws an Error that names it.
//
// Reads go through pread rather than a mapping: they add nothing to the resident set, and a file
// that shrinks meanwhile gives an error instead of SIGBUS.
class File {
 public:
  enum class Mode : uint8_t { kRead, kAppend };  // kAppend creates the file if need be.

  explicit File(std::filesystem::path path, Mode mode = Mode::kRead);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  size_t size() const;
  int64_t modified() const;  // In nanoseconds.
  bool is_deleted() const;
  void read(size_t offset, std::span<std::byte> out) const;
  // Lets the page cache drop this part.
  void evict(size_t offset, size_t bytes) const;

  void append(std::string_view bytes);
  void clear();
  void sync();
  // Has the disk begin on what is written, without waiting for it.
  void start_sync() const;

  // Advisory locks, held until the file closes.
  bool try_lock();
  void lock();

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

inline constexpr size_t kMaxTextFileBytes = size_t{256} << 20U;

// By its byte-order mark.
bool is_utf16(std::string_view text);

// The contents, without a UTF-8 byte-order mark. UTF-16 is refused by name.
std::string read_text_file(const std::filesystem::path& path);

// Readers see the old contents or the new, never a part.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace isoline
