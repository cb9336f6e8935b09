#include "emulator/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <new>
#include <vector>

namespace isoline::emulator {
namespace {

constexpr uint64_t kFirstAddress = uint64_t{1} << 62U;
constexpr uint64_t kSpacing = uint64_t{1} << 38U;
constexpr size_t kLargestPoisoned = size_t{128} << 20U;

struct Allocation {
  std::byte* data = nullptr;
  size_t bytes = 0;
  int gpu = 0;
  bool is_written = false;
  WordHistory* history = nullptr;

  size_t history_bytes() const { return (bytes / 4 + 1) * sizeof(WordHistory); }
  size_t taken() const { return (bytes + 255) / 256 * 256; }
};

// Numbers are never reused, so a freed address stays invalid.
std::vector<Allocation> allocations;
std::map<int, size_t> in_use;

Allocation* allocation_at(uint64_t address) {
  const uint64_t number = (address - kFirstAddress) / kSpacing;
  return number < allocations.size() ? &allocations[number] : nullptr;
}

void* map_zeros(size_t bytes) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return data;
}

}  // namespace

uint64_t allocate(size_t bytes, int gpu) {
  void* data = map_zeros(bytes);
  if (bytes <= kLargestPoisoned) std::memset(data, 0xFF, bytes);
  allocations.push_back({static_cast<std::byte*>(data), bytes, gpu});
  in_use[gpu] += allocations.back().taken();
  return kFirstAddress + (allocations.size() - 1) * kSpacing;
}

bool release(uint64_t address) {
  Allocation* found = allocation_at(address);
  if (found == nullptr || found->data == nullptr || address % kSpacing != 0) return false;
  ::munmap(found->data, found->bytes);
  if (found->history != nullptr) ::munmap(found->history, found->history_bytes());
  in_use[found->gpu] -= found->taken();
  *found = {};
  return true;
}

size_t bytes_in_use(int gpu) { return in_use[gpu]; }

bool& is_written(uint64_t address) { return allocation_at(address)->is_written; }

WordHistory* history_of(uint64_t address) {
  Allocation& found = *allocation_at(address);
  if (found.history == nullptr) {
    found.history = static_cast<WordHistory*>(map_zeros(found.history_bytes()));
  }
  return found.history + address % kSpacing / 4;
}

std::byte* find_bytes(uint64_t address, size_t bytes, int gpu) {
  const Allocation* found = allocation_at(address);
  const size_t offset = address % kSpacing;
  const bool is_inside = found != nullptr && found->gpu == gpu && offset + bytes <= found->bytes;
  return is_inside ? found->data + offset : nullptr;
}

}  // namespace isoline::emulator
