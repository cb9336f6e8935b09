#include "base/machine.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "base/topology.h"

namespace isoline {
namespace {

namespace fs = std::filesystem;

// The number at `position` among the file's words; none for "max", -1 or a missing file.
std::optional<size_t> number_in(const fs::path& path, int position = 0) {
  std::ifstream file(path);
  long long value = -1;
  for (int i = 0; i <= position; ++i) file >> value;
  return file && value >= 0 ? std::optional<size_t>(value) : std::nullopt;
}

// The number that follows `key`, in a file of "key value" lines.
std::optional<size_t> entry_in(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// The folders of every group that the process is in, and of their ancestors. Inside a container
// only some of them exist.
std::vector<fs::path> control_groups(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(group).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

template <typename T>
void lower(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

}  // namespace

ContainerLimits container_limits(const fs::path& root) {
  ContainerLimits limits;
  const auto limit_cpus = [&](std::optional<size_t> quota, std::optional<size_t> period) {
    if (!quota || !period || *period == 0) return;
    lower(limits.cpus, static_cast<double>(*quota) / static_cast<double>(*period));
  };
  for (const fs::path& group : control_groups(root)) {
    const auto limit_memory = [&](const char* limit_file, const char* usage_file,
                                  const std::string& prefix) {
      const std::optional<size_t> limit = number_in(group / limit_file);
      if (!limit) return;
      lower(limits.memory, *limit);
      const size_t used = number_in(group / usage_file).value_or(0);
      const size_t page_cache =
          entry_in(group / "memory.stat", prefix + "inactive_file").value_or(0) +
          entry_in(group / "memory.stat", prefix + "active_file").value_or(0);
      lower(limits.free_memory, *limit - std::min(*limit, used - std::min(used, page_cache)));
    };
    limit_cpus(number_in(group / "cpu.max"), number_in(group / "cpu.max", 1));
    limit_cpus(number_in(group / "cpu.cfs_quota_us"), number_in(group / "cpu.cfs_period_us"));
    limit_memory("memory.max", "memory.current", "");
    limit_memory("memory.high", "memory.current", "");  // Past it, the kernel throttles the group.
    limit_memory("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return limits;
}

size_t usable_cores() {
  size_t cores = cores_in_affinity_mask().size();
  if (cores == 0) cores = std::thread::hardware_concurrency();
  if (const std::optional<double> quota = container_limits().cpus) {
    cores = std::min(cores, static_cast<size_t>(std::lround(*quota)));
  }
  return std::max<size_t>(cores, 1);
}

size_t available_memory() {
  std::optional<size_t> bytes = container_limits().free_memory;
  if (const auto kib = entry_in("/proc/meminfo", "MemAvailable:")) lower(bytes, *kib * 1024);
  for (const auto& [resource, usage] :
       {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    const size_t mapped = entry_in("/proc/self/status", usage).value_or(0) * 1024;
    lower<size_t>(bytes, limit.rlim_cur - std::min<size_t>(limit.rlim_cur, mapped));
  }
  return bytes.value_or(std::numeric_limits<size_t>::max());
}

size_t memory_left_in_share(double share) {
  std::optional<size_t> total = container_limits().memory;
  if (const auto kib = entry_in("/proc/meminfo", "MemTotal:")) lower(total, *kib * 1024);
  const auto allowed = static_cast<size_t>(share * static_cast<double>(total.value_or(0)));
  return allowed - std::min(allowed, entry_in("/proc/self/status", "VmRSS:").value_or(0) * 1024);
}

}  // namespace isoline
