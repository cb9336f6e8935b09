#include "backends/pjrt/device/accelerator.h"

#include <xxhash.h>

#include <fstream>

#include "base/digest.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/mapped_file.h"

namespace isoline::backends::pjrt {
namespace {

namespace fs = std::filesystem;

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string number_field(unsigned field, int64_t value) {
  return varint(field << 3U) + varint(value);
}

std::string nested_field(unsigned field, const std::string& bytes) {
  return varint(field << 3U | 2U) + varint(bytes.size()) + bytes;
}

// XLA's CompileOptionsProto, in protobuf's wire format.
std::string compile_options(const Client& client, std::span<const size_t> replicas) {
  constexpr unsigned kBuildOptions = 3;
  constexpr unsigned kPortable = 4;
  constexpr unsigned kDeviceOrdinal = 1;  // These are of the build options.
  constexpr unsigned kReplicas = 4;
  constexpr unsigned kPartitions = 5;
  constexpr unsigned kAssignment = 9;
  const auto count = static_cast<int64_t>(std::max<size_t>(replicas.size(), 1));
  const std::string build = number_field(kDeviceOrdinal, -1) + number_field(kReplicas, count) +
                            number_field(kPartitions, 1);
  if (replicas.empty()) return nested_field(kBuildOptions, build) + number_field(kPortable, 1);

  std::string ids;
  for (const size_t device : replicas) ids += number_field(1, client.id_of(device));
  const std::string assignment = number_field(1, count) + number_field(2, 1) + nested_field(3, ids);
  return nested_field(kBuildOptions, build + nested_field(kAssignment, assignment));
}

// A CPU plug-in compiles for the very CPU that it is on.
std::string features_of_cpu() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line;
  }
  return {};
}

// A plug-in need not give a version that changes, so its bytes count too.
std::string identify(const Client& client, const fs::path& plugin) {
  const MappedFile file(plugin);
  Hasher hasher;
  hasher.add(std::to_string(XXH3_64bits(file.bytes().data(), file.bytes().size())));
  hasher.add(client.platform()).add(client.version());
  if (client.platform() == "cpu") hasher.add(features_of_cpu());
  for (const char* flags : {"XLA_FLAGS", "NEURON_CC_FLAGS"}) {
    hasher.add(environment({flags}).value_or(""));
  }
  return short_hex(hasher.finish());
}

std::string seal_of(std::string_view bytes) { return short_hex(Hasher().add(bytes).finish()); }

}  // namespace

Accelerator::Accelerator(const fs::path& plugin, const ClientOptions& options,
                         std::optional<fs::path> cache)
    : client_(open_plugin(plugin, options)),
      identity_(identify(*client_, plugin)),
      cache_(std::move(cache)) {}

Executable Accelerator::load(const std::string& program, std::span<const size_t> replicas) {
  const std::string options = compile_options(*client_, replicas);
  const std::string name = identity_ + "-" + short_hex(Hasher().add(program).add(options).finish());
  std::unique_lock lock(mutex_);
  auto entry = executables_.find(name);
  if (entry == executables_.end()) {
    const auto make = [this, name, options, text = program]() mutable {
      Executable executable = find_or_compile(name, text, options);
      std::string().swap(text);  // The entry keeps this function.
      return executable;
    };
    entry = executables_.emplace(name, make).first;
  }
  lock.unlock();
  return entry->second.get();
}

Executable Accelerator::find_or_compile(const std::string& name, const std::string& program,
                                        const std::string& options) {
  for (const std::optional<fs::path>& folder : {shipped_, cache_}) {
    const Executable found = folder ? read(*folder / (name + ".bin")) : nullptr;
    if (!found) continue;
    const std::lock_guard lock(mutex_);
    ++counts_.cached;
    return found;
  }
  Executable executable = client_->compile(program, options);
  if (cache_) keep(name, program, executable);
  const std::lock_guard lock(mutex_);
  ++counts_.compiled;
  return executable;
}

Executable Accelerator::read(const fs::path& file) const {
  std::error_code unreadable;
  if (!exists(file, unreadable)) return nullptr;
  try {
    const MappedFile mapped(file);
    const std::string_view all(reinterpret_cast<const char*>(mapped.bytes().data()),
                               mapped.bytes().size());
    const std::string_view body = all.substr(std::min(all.size(), seal_of("").size()));
    if (!all.starts_with(seal_of(body))) fail("it does not match its checksum");
    return client_->deserialize(body);
  } catch (const Error& error) {
    log::warning("{} is of no use, and is compiled again: {}", file.string(), error.what());
    return nullptr;
  }
}

// The text is for people: for a bug report to the compiler's makers, say.
void Accelerator::keep(const std::string& name, const std::string& program,
                       const Executable& executable) {
  try {
    fs::create_directories(*cache_);
    write_file_atomically(*cache_ / (name + ".mlir"), program);
    write_file_atomically(*cache_ / (name + ".bin"), contents_of(executable));
  } catch (const std::runtime_error& error) {
    std::call_once(warned_, [&] { log::warning("programs are not cached: {}", error.what()); });
  }
}

std::string Accelerator::contents_of(const Executable& executable) const {
  const std::string bytes = client_->serialize(executable);
  return seal_of(bytes) + bytes;
}

Accelerator::Counts Accelerator::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

std::map<std::string, std::string> Accelerator::export_files() const {
  std::map<std::string, std::string> files;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, executable] : executables_) {
    files[name + ".bin"] = contents_of(executable.get());
  }
  return files;
}

}  // namespace isoline::backends::pjrt
