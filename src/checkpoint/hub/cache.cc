#include "checkpoint/hub/cache.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>
#include <vector>

#include "base/environment.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/strings.h"
#include "checkpoint/hub/progress_bar.h"

namespace isoline::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSha1Digits = 40;

// The hash of the file, of the same kind as `etag`.
std::string hash_like(const std::string& etag, const File& file) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const bool git_blob = etag.size() == kSha1Digits;
  if (EVP_DigestInit_ex(hash.get(), git_blob ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    fail("cannot verify {}: OpenSSL refuses the hash function", file.path().string());
  }
  const size_t size = file.size();
  if (git_blob) {
    const std::string prefix = fmt::format("blob {}", size);
    EVP_DigestUpdate(hash.get(), prefix.c_str(), prefix.size() + 1);
  }
  std::vector<std::byte> buffer(size_t{1} << 20U);
  for (size_t offset = 0; offset < size; offset += buffer.size()) {
    const auto part = std::span(buffer).first(std::min(buffer.size(), size - offset));
    file.read(offset, part);
    EVP_DigestUpdate(hash.get(), part.data(), part.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(hash.get(), digest.data(), &length);
  std::string hex;
  for (unsigned i = 0; i < length; ++i) hex += fmt::format("{:02x}", digest[i]);
  return hex;
}

struct Download {
  const Client& client;
  const std::string& commit;
  const std::string& file;
  RemoteFile remote;

  void continue_into(File& partial) const {
    if (partial.size() == remote.size) return;
    ProgressBar bar(file, remote.size);
    client.download(commit, file, partial.size(), [&](size_t offset, std::string_view bytes) {
      if (offset + bytes.size() > remote.size) {
        fail("the hub sent more than the {} bytes it announced for {}", remote.size, file);
      }
      if (offset == 0) partial.clear();
      partial.append(bytes);
      bar.update(offset + bytes.size());
    });
    if (partial.size() < remote.size) {
      throw Unreachable(
          fmt::format("{} ended at byte {} of {}", file, partial.size(), remote.size));
    }
  }

  bool complete_and_verify(File& partial) const {
    with_retries([&] { continue_into(partial); }, [&] { return partial.size(); });
    return hash_like(remote.etag, partial) == remote.etag;
  }

  void save_as(const fs::path& blob) const {
    File partial(blob.string() + ".incomplete", File::Mode::kAppend);
    if (partial.size() > remote.size) partial.clear();
    const size_t room = fs::space(blob.parent_path()).available;
    if (remote.size - partial.size() > room) {
      fail("{} needs {}, and the disk of {} has {} free", file, format_bytes(remote.size),
           blob.parent_path().string(), format_bytes(room));
    }
    const bool resumed = partial.size() != 0;
    bool intact = complete_and_verify(partial);
    if (!intact && resumed) {
      partial.clear();
      intact = complete_and_verify(partial);
    }
    if (!intact) {
      fs::remove(partial.path());
      fail("{} arrived damaged: its checksum is not {}", file, remote.etag);
    }
    partial.sync();
    fs::rename(partial.path(), blob);
  }
};

}  // namespace

Cache::Cache(const fs::path& root, const std::string& repository)
    : folder_(root / ("models--" + replace_all(repository, "/", "--"))),
      locks_(root / ".locks" / folder_.filename()) {}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

std::optional<std::string> Cache::recall(const std::string& revision) const {
  const fs::path ref = folder_ / "refs" / revision;
  const std::string commit(fs::is_regular_file(ref) ? trim(read_text_file(ref)) : revision);
  return !commit.empty() && fs::is_directory(snapshot(commit)) ? std::optional(commit)
                                                               : std::nullopt;
}

void Cache::remember(const std::string& revision, const std::string& commit) const {
  if (recall(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  fs::create_directories(ref.parent_path());
  write_file_atomically(ref, commit);
}

std::vector<std::string> Cache::recall_files(const std::string& commit) const {
  const fs::path path = folder_ / ".isoline-files" / commit;
  const std::string text = fs::exists(path) ? read_text_file(path) : "";
  const std::vector<std::string_view> files = split(text, "\n");
  return {files.begin(), files.end()};
}

void Cache::remember_files(const Listing& listing) const {
  const fs::path path = folder_ / ".isoline-files" / listing.commit;
  fs::create_directories(path.parent_path());
  write_file_atomically(path, fmt::format("{}", fmt::join(listing.files, "\n")));
}

namespace {

bool try_to_link(const fs::path& blob, const fs::path& link) {
  if (is_on(environment({"HF_HUB_DISABLE_SYMLINKS"}).value_or(""))) return false;
  std::error_code unsupported;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, unsupported);
  return !unsupported;
}

}  // namespace

void Cache::fetch(const Client& client, const std::string& commit, const std::string& file) const {
  const fs::path link = snapshot(commit) / file;
  if (fs::exists(link)) return;
  const RemoteFile remote = client.describe(commit, file);
  const fs::path blob = folder_ / "blobs" / remote.etag;
  for (const fs::path& folder : {locks_, blob.parent_path(), link.parent_path()}) {
    fs::create_directories(folder);
  }

  File lock(locks_ / (remote.etag + ".lock"), File::Mode::kAppend);
  if (!lock.try_lock()) {
    log::info("waiting for another process that is downloading {}", file);
    lock.lock();
  }
  if (fs::exists(link)) return;
  const bool is_new = !fs::exists(blob);
  if (is_new) Download{client, commit, file, remote}.save_as(blob);
  fs::remove(link);  // It may dangle.
  if (try_to_link(blob, link)) return;
  // As huggingface_hub does. An older blob stays, since other snapshots may link to it.
  const fs::path whole = blob.string() + (is_new ? "" : ".copy");
  if (!is_new) fs::copy_file(blob, whole, fs::copy_options::overwrite_existing);
  fs::rename(whole, link);
}

}  // namespace isoline::hub
