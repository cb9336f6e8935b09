#include "artifact/staging_dir.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/file_names.h"

namespace isoline::artifact {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWorkshop = ".isoline-draft";
constexpr const char* kLockFile = "lock";

// Relative to the folder, without what a file system or an unfinished compiler puts there.
std::set<std::string> files_in(const fs::path& folder, size_t most = SIZE_MAX) {
  std::set<std::string> files;
  for (fs::recursive_directory_iterator next(folder), end; next != end && files.size() < most;
       ++next) {
    const std::string name = next->path().lexically_relative(folder);
    if (name == kWorkshop || name == "lost+found") {
      next.disable_recursion_pending();
    } else if (next->is_symlink() || !next->is_directory()) {
      files.insert(name);
    }
  }
  return files;
}

// A mount point cannot be renamed, and neither can what is in a folder that we may not change.
bool can_be_renamed(const fs::path& folder) {
  struct statx status{};
  if (::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) != 0) return true;
  return (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) == 0 &&
         ::access(folder.parent_path().c_str(), W_OK) == 0 && !fs::equivalent(folder, ".");
}

void sync_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool failed = descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL);
  const std::string cause = std::generic_category().message(errno);
  if (descriptor >= 0) ::close(descriptor);
  if (failed) fail("cannot write {}: {}", path.string(), cause);
}

void check_ours(const fs::path& folder) {
  if (const auto reason = why_not_ours(folder)) fail("{}, and is left untouched", *reason);
}

}  // namespace

std::optional<std::string> why_not_ours(const fs::path& folder) {
  constexpr size_t kMostFiles = 100'000;
  if (!exists(folder)) return std::nullopt;
  if (!is_directory(folder)) return folder.string() + " is a file";
  if (checkpoint::has_neuron_artifacts(folder)) {
    return folder.string() + " holds Neuron's own compiled artifacts";
  }
  const bool is_compiled = exists(folder / checkpoint::kManifestFile);
  for (const std::string& file : files_in(folder, is_compiled ? kMostFiles : 1)) {
    const bool is_known = file == checkpoint::kManifestFile || file == kCardFile ||
                          checkpoint::belongs_to_compiled_model(file);
    if (is_compiled && is_known) continue;
    return fmt::format("{} holds {}, which isoline did not write", folder.string(), file);
  }
  return std::nullopt;
}

StagingDir::StagingDir(const fs::path& target)
    : target_(fs::weakly_canonical(fs::absolute(target))) {
  if (!target_.has_filename()) target_ = target_.parent_path();
  check_ours(target_);
  work_dir_ = can_be_renamed(target_)
                  ? target_.parent_path() / ("." + target_.filename().string() += kWorkshop)
                  : target_ / kWorkshop;
  folder_ = work_dir_ / "model";
  // Whoever finishes removes the lock's file, so one that is won may be a lock on nothing.
  do {
    std::error_code error;
    fs::create_directories(work_dir_, error);
    if (error) fail("cannot write {}: {}", target_.string(), error.message());
    try {
      lock_ = std::make_unique<File>(work_dir_ / kLockFile, File::Mode::kAppend);
    } catch (const Error&) {
      if (exists(work_dir_)) throw;
      lock_.reset();
      continue;
    }
    if (lock_->try_lock()) continue;
    log::info("waiting for another process to finish compiling {}", target_.string());
    lock_->lock();
  } while (!lock_ || lock_->is_deleted());
  fs::remove_all(folder_);
  fs::create_directory(folder_);
}

StagingDir::~StagingDir() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  fs::remove(work_dir_ / kLockFile, ignored);
  fs::remove(work_dir_, ignored);  // Unless the next compiler is in it already.
}

std::unique_ptr<File> StagingDir::create(const std::string& name) const {
  const fs::path path = folder_ / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);
  return std::make_unique<File>(path, File::Mode::kAppend);
}

void StagingDir::commit() {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder_)) {
    sync_to_disk(entry.path());
  }
  sync_to_disk(folder_);
  check_ours(target_);
  const bool is_beside = work_dir_.parent_path() != target_;
  if (is_beside && exists(target_)) fs::permissions(folder_, fs::status(target_).permissions());
  if (!is_beside ||
      (::rename(folder_.c_str(), target_.c_str()) != 0 &&
       ::renameat2(AT_FDCWD, folder_.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0)) {
    move_files();
  }
  sync_to_disk(work_dir_.parent_path());
}

// The manifest goes first. If this is cut short, the folder is then known to be ours and damaged.
void StagingDir::move_files() const {
  std::set<std::string> files = files_in(folder_);
  std::set<std::string> outdated = files_in(target_);
  const auto move = [&](const std::string& file) {
    fs::create_directories((target_ / file).parent_path());
    fs::rename(folder_ / file, target_ / file);
    outdated.erase(file);
  };
  move(files.extract(checkpoint::kManifestFile).value());
  std::ranges::for_each(files, move);
  for (const std::string& file : outdated) fs::remove(target_ / file);
  sync_to_disk(target_);
}

}  // namespace isoline::artifact
