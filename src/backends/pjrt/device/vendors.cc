#include "backends/pjrt/device/vendors.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <set>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "base/strings.h"

namespace isoline::backends::pjrt {
namespace {

namespace fs = std::filesystem;

// Of the header in the build. Neuron's plug-in speaks a range of versions, and is told which.
constexpr const char* kApiVersion = "0.81";
constexpr const char* kNeuronLibrary = "libneuronpjrt.so";

std::set<fs::path> entries_of(const fs::path& folder, std::string_view prefix) {
  std::set<fs::path> found;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.path().filename().string().starts_with(prefix)) found.insert(entry.path());
  }
  return found;
}

// A relative entry would load code from wherever the program is started.
std::vector<fs::path> listed_in(const char* variable) {
  std::vector<fs::path> paths;
  const std::string list = environment({variable}).value_or("");
  for (const std::string_view path : split(list, ":")) {
    if (path.starts_with('/')) paths.emplace_back(path);
  }
  return paths;
}

std::vector<fs::path> package_folders() {
  std::vector<fs::path> prefixes = listed_in("VIRTUAL_ENV");
  for (const fs::path& prefix : listed_in("CONDA_PREFIX")) prefixes.push_back(prefix);
  for (const fs::path& programs : listed_in("PATH")) prefixes.push_back(programs.parent_path());
  for (const fs::path& home : listed_in("HOME")) prefixes.push_back(home / ".local");
  for (const fs::path& prefix : entries_of("/opt", "aws_neuron")) prefixes.push_back(prefix);

  std::vector<fs::path> folders = listed_in("PYTHONPATH");
  for (const fs::path& prefix : prefixes) {
    for (const fs::path& python : entries_of(prefix / "lib", "python3")) {
      folders.push_back(python / "site-packages");
      folders.push_back(python / "dist-packages");
    }
  }
  return folders;
}

unsigned free_port() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket < 0) return 0;
  if (::bind(socket, generic, size) == 0) ::getsockname(socket, generic, &size);
  ::close(socket);
  return ntohs(address.sin_port);
}

// `flag` is --name=value. One of that name in the variable stays.
void add_flag(const char* variable, const std::string& flag) {
  const std::string given = environment({variable}).value_or("");
  if (given.find(flag.substr(0, flag.find('='))) != std::string::npos) return;
  ::setenv(variable, std::string(trim(given + " " + flag)).c_str(), 1);
}

void prepare_neuron(const fs::path& packages) {
  // The plug-in speaks a range of versions, and is told which. Its runtime wants a port of its own.
  ::setenv("NEURON_INTERNAL_PJRT_C_API_VERSION", kApiVersion, 0);
  ::setenv("NEURON_RT_ROOT_COMM_ID", fmt::format("localhost:{}", free_port()).c_str(), 0);
  // As NxD Inference compiles. With casts, float32 matmuls would be rounded and fail the
  // self-check.
  add_flag("NEURON_CC_FLAGS", "--model-type=transformer");
  add_flag("NEURON_CC_FLAGS", "--auto-cast=none");
  // The plug-in runs the compiler, which is in the same environment.
  const fs::path programs = packages.parent_path().parent_path().parent_path() / "bin";
  if (!exists(programs / "neuronx-cc")) return;
  ::setenv("PATH", (programs.string() + ":" + environment({"PATH"}).value_or("")).c_str(), 1);
}

void prepare_cuda(const fs::path& packages) {
  for (const char* toolkit : {"nvidia/cu13", "nvidia/cuda_nvcc"}) {
    if (!exists(packages / toolkit / "nvvm")) continue;
    add_flag("XLA_FLAGS", "--xla_gpu_cuda_data_dir=" + (packages / toolkit).string());
  }
}

// From a list such as "0-3,6".
std::vector<size_t> cores_in(std::string_view list) {
  constexpr size_t kMostCores = 4096;
  std::vector<size_t> cores;
  for (const std::string_view range : split(list, ", ")) {
    const std::optional<size_t> first = parse_number<size_t>(range.substr(0, range.find('-')));
    const std::optional<size_t> last = parse_number<size_t>(range.substr(range.find('-') + 1));
    if (!first || !last || *last > kMostCores)
      fail("NEURON_RT_VISIBLE_CORES must list cores, as in 0-3; not '{}'", list);
    for (size_t core = *first; core <= *last; ++core) cores.push_back(core);
  }
  return cores;
}

}  // namespace

void reserve_neuron_cores(size_t process, size_t processes, size_t ranks) {
  constexpr const char* kVisible = "NEURON_RT_VISIBLE_CORES";
  constexpr const char* kCount = "NEURON_RT_NUM_CORES";
  const std::optional<std::string> visible = environment({kVisible});
  if (!visible && environment({kCount})) return;
  if (processes == 1) {
    // Trainium 2 takes no other count, short of whole devices.
    if (!visible && ranks == 1) ::setenv(kCount, "1", 1);
    return;
  }
  // With fewer cores than processes, each has been given its own already.
  const std::vector<size_t> cores = cores_in(visible.value_or(fmt::format("0-{}", processes - 1)));
  if (cores.size() >= processes) ::setenv(kVisible, std::to_string(cores[process]).c_str(), 1);
}

bool has_neuron_device() { return ::access("/dev/neuron0", F_OK) == 0; }

std::optional<fs::path> find_neuron_plugin() {
  for (const fs::path& folder : package_folders()) {
    fs::path plugin = folder / "libneuronxla" / kNeuronLibrary;
    if (::access(plugin.c_str(), R_OK) == 0) return plugin;
  }
  return std::nullopt;
}

std::string_view vendor_of(const fs::path& plugin) {
  if (plugin.filename() == kNeuronLibrary) return "neuron";
  return plugin.filename() == "xla_cuda_plugin.so" ? "cuda" : "";
}

void prepare_plugin(std::string_view vendor, const fs::path& plugin) {
  const fs::path package = absolute(plugin).parent_path();
  if (vendor == "neuron") prepare_neuron(package.parent_path());
  if (vendor == "cuda") prepare_cuda(package.parent_path().parent_path());
}

}  // namespace isoline::backends::pjrt
