#include "base/memory.h"

#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace isoline {

PageBuffer::PageBuffer(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  if (bytes == 0) return;
  const size_t alignment = bytes >= kHugePage ? kHugePage : 1;
  size_t mapped = bytes + alignment - 1;
  void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    fail("cannot reserve {} of memory: {}", format_bytes(bytes), cause);
  }
  mapping_ = {start, Unmap{mapped}};
  start_ = static_cast<std::byte*>(std::align(alignment, bytes, start, mapped));
  // Only whole huge pages, so that the tail is not rounded up to one.
  if (bytes >= kHugePage) ::madvise(start_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void PageBuffer::Unmap::operator()(void* mapping) const { ::munmap(mapping, bytes); }

std::string format_bytes(size_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, amount < 10 ? 2 : 1, kUnits[unit]);
}

}  // namespace isoline
