#pragma once

#include <map>
#include <mutex>

#include "backends/pjrt/device/client.h"
#include "base/lazy.h"

namespace isoline::backends::pjrt {

// A plug-in's devices, and the programs that have been compiled for them. Any thread may use it.
class Accelerator {
 public:
  // Executables are kept in the folder `cache`.
  Accelerator(const std::filesystem::path& plugin, const ClientOptions& options,
              std::optional<std::filesystem::path> cache);

  const Client& client() const { return *client_; }
  // Tells apart any two plug-ins, kinds of device or compiler flags.
  const std::string& identity() const { return identity_; }
  void also_look_in(std::filesystem::path folder) { shipped_ = std::move(folder); }

  // With no `replicas`, it runs on any one device. Equal programs share an executable.
  Executable load(const std::string& program, std::span<const size_t> replicas = {});

  struct Counts {
    size_t compiled = 0;
    size_t cached = 0;
  };
  Counts counts() const;
  // Every executable so far, as the files that `load` would find.
  std::map<std::string, std::string> export_files() const;

 private:
  Executable find_or_compile(const std::string& name, const std::string& program,
                             const std::string& options);
  Executable read(const std::filesystem::path& file) const;
  void keep(const std::string& name, const std::string& program, const Executable& executable);
  std::string contents_of(const Executable& executable) const;

  std::unique_ptr<Client> client_;
  std::string identity_;
  std::optional<std::filesystem::path> cache_;
  std::optional<std::filesystem::path> shipped_;
  mutable std::mutex mutex_;
  std::map<std::string, Lazy<Executable>> executables_;  // By the name of the file.
  Counts counts_;
  std::once_flag warned_;
};

}  // namespace isoline::backends::pjrt
