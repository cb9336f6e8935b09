#include "api/monitoring/process_metrics.h"

#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>

namespace isoline::api {
namespace {

const std::chrono::duration<double> kStartTime =
    std::chrono::system_clock::now().time_since_epoch();

double seconds_in(const timeval& time) {
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
}

}  // namespace

std::vector<prometheus::MetricFamily> collect_process_metrics() {
  using enum prometheus::MetricType;
  std::vector<prometheus::MetricFamily> families;
  const auto add = [&](const char* name, const char* help, prometheus::MetricType type,
                       auto value) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    families.push_back({std::string("process_") + name, help, type, {metric}});
  };
  rusage usage{};
  rlimit files{};
  ::getrusage(RUSAGE_SELF, &usage);
  ::getrlimit(RLIMIT_NOFILE, &files);
  long mapped_pages = 0;
  long resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  std::error_code ignored;
  const auto open_files =
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored), {});

  add("cpu_seconds_total", "User and system CPU time.", Counter,
      seconds_in(usage.ru_utime) + seconds_in(usage.ru_stime));
  add("virtual_memory_bytes", "Mapped memory.", Gauge, mapped_pages * ::getpagesize());
  add("resident_memory_bytes", "Resident memory.", Gauge, resident_pages * ::getpagesize());
  add("start_time_seconds", "When the process started, in Unix time.", Gauge, kStartTime.count());
  add("open_fds", "Open file descriptors.", Gauge, open_files);
  add("max_fds", "The limit on those.", Gauge, files.rlim_cur);
  return families;
}

}  // namespace isoline::api
