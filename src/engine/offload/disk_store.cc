// A file for each value, named by its key and followed by a checksum of both. A file gets its name
// only once it is written, and its modification time says when it was last used.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/strings.h"
#include "engine/offload/block_store.h"

namespace isoline::engine {
namespace {

namespace fs = std::filesystem;

using Checksum = std::array<uint64_t, 2>;

Checksum checksum_of(const Digest& key, std::span<const std::byte> value) {
  const XXH128_hash_t hash =
      XXH3_128bits_withSeed(value.data(), value.size(), XXH3_64bits(key.data(), key.size()));
  return {hash.low64, hash.high64};
}

// The given folder may be anyone's. Prompts can be recovered from keys and values, and forged ones
// would change replies, so they go into a folder that only this user can enter.
fs::path make_private_folder(const fs::path& parent) {
  const fs::path folder = fs::absolute(parent) / fmt::format("isoline-kv-{}", ::geteuid());
  std::error_code error;
  fs::create_directories(parent, error);
  if (!error && ::mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    error = {errno, std::generic_category()};
  if (error) fail("cannot keep the KV cache in {}: {}", parent.string(), error.message());
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail("cannot keep the KV cache in {}: it must be a folder of this user's, with mode 700",
         folder.string());
  }
  return folder;
}

class DiskStore final : public BlockStore {
 public:
  DiskStore(const fs::path& parent, size_t most_bytes)
      : parent_(fs::absolute(parent)),
        folder_(make_private_folder(parent)),
        most_bytes_(most_bytes) {
    shrink_to(most_bytes_);
  }

  bool touch(const Digest& key) override { return set_time(path_of(key)); }

  bool read(const Digest& key, std::span<std::byte> out) override {
    const fs::path path = path_of(key);
    bool is_open = false;
    try {
      const File file(path);
      is_open = true;
      Checksum checksum{};
      file.read(0, out);
      file.read(out.size(), std::as_writable_bytes(std::span(checksum)));
      if (checksum == checksum_of(key, out)) return true;
    } catch (const Error&) {
      if (!is_open) return false;  // It is gone, or this process has no descriptor to spare.
    }
    if (::unlink(path.c_str()) == 0) log::warning("removed {}, which was damaged", path.string());
    return false;
  }

  void write(const Digest& key, std::span<const std::byte> value) override {
    const fs::path draft = folder_ / (random_hex() + ".tmp");
    try {
      make_private_folder(parent_);  // Someone may have deleted it, to empty the cache.
      if (!make_room(taken_by(value.size() + sizeof(Checksum)))) return;
      const Checksum checksum = checksum_of(key, value);
      {
        File file(draft, File::Mode::kAppend);
        ::fchmod(file.descriptor(), S_IRUSR | S_IWUSR);
        file.append({reinterpret_cast<const char*>(value.data()), value.size()});
        file.append({reinterpret_cast<const char*>(checksum.data()), sizeof checksum});
      }
      set_time(draft);
      fs::rename(draft, path_of(key));
    } catch (const std::runtime_error& error) {
      ::unlink(draft.c_str());
      if (!has_warned_.exchange(true))
        log::warning("some prefixes are not being saved, which costs only speed: {}", error.what());
    }
  }

  void clear() override {
    const std::lock_guard lock(mutex_);
    shrink_to(0);
  }

 private:
  // Others write to the folder too, so it is counted anew after this share of its limit.
  static constexpr size_t kRecounts = 16;

  static size_t taken_by(size_t file_bytes) {
    return round_up(std::max<size_t>(file_bytes, 1), 4096);
  }

  // The file system's own clock ticks too seldom to order a prefix's blocks.
  static bool set_time(const fs::path& path) {
    std::error_code error;
    fs::last_write_time(path, fs::file_time_type::clock::now(), error);
    return !error;
  }

  fs::path path_of(const Digest& key) const {
    return folder_ / fmt::format("{:02x}", fmt::join(key, ""));
  }

  bool make_room(size_t bytes) {
    if (bytes > most_bytes_) return false;
    const std::lock_guard lock(mutex_);
    const size_t slack = most_bytes_ / kRecounts;
    if (counted_ + added_ + bytes > most_bytes_ || added_ > slack)
      shrink_to(most_bytes_ - std::max(slack, bytes));
    added_ += bytes;
    return true;
  }

  // Drafts that a killed server has left grow old, and go like any other file.
  void shrink_to(size_t most) {
    std::vector<std::tuple<int64_t, size_t, std::string>> files;
    std::error_code error;
    counted_ = added_ = 0;
    for (fs::directory_iterator entry(folder_, error), end; entry != end; entry.increment(error)) {
      struct stat status{};
      if (::lstat(entry->path().c_str(), &status) != 0) continue;
      files.emplace_back(status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec,
                         taken_by(status.st_size), entry->path().filename());
      counted_ += taken_by(status.st_size);
    }
    std::ranges::sort(files);
    for (const auto& [time, bytes, name] : files) {
      if (counted_ <= most) break;
      ::unlink((folder_ / name).c_str());
      counted_ -= bytes;
    }
  }

  fs::path parent_;
  fs::path folder_;
  size_t most_bytes_;
  std::atomic<bool> has_warned_ = false;
  std::mutex mutex_;
  size_t counted_ = 0;
  size_t added_ = 0;  // By this process, since that count.
};

}  // namespace

std::shared_ptr<BlockStore> open_disk_store(const fs::path& folder, size_t most_bytes) {
  return std::make_shared<DiskStore>(folder, most_bytes);
}

}  // namespace isoline::engine
