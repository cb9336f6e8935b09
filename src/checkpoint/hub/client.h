#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/hub/retry.h"
#include "checkpoint/hub/settings.h"

namespace isoline::hub {

struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

struct RemoteFile {
  std::string etag;  // The SHA-256 of a large file, or the Git blob hash of a small one.
  size_t size = 0;
};

// The hub's HTTP protocol, for one repository. Only `describe` and `read` try again themselves.
class Client {
 public:
  // Receives bytes along with their offset in the file.
  using Sink = std::function<void(size_t offset, std::string_view bytes)>;

  Client(Settings settings, std::string repository);

  Listing list(const std::string& revision) const;
  RemoteFile describe(const std::string& commit, const std::string& file) const;
  // Asks for the bytes from `offset` on. A server that cannot resume starts from zero.
  void download(const std::string& commit, const std::string& file, size_t offset,
                const Sink& sink) const;
  // Downloads just these bytes.
  std::string read(const std::string& commit, const std::string& file, size_t offset,
                   size_t count) const;

 private:
  std::string url_of(const std::string& commit, const std::string& file) const;

  Settings settings_;
  std::string repository_;
};

}  // namespace isoline::hub
