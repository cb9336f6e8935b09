#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

// The GPU's memory. An address holds the number of its allocation, so every access is checked
// exactly, and the host crashes if it follows one.
namespace isoline::emulator {

// New memory holds NaNs, unless it is very large.
uint64_t allocate(size_t bytes, int gpu = 0);
bool release(uint64_t address);
size_t bytes_in_use(int gpu);

// Null unless all these bytes lie in one allocation of that GPU.
std::byte* find_bytes(uint64_t address, size_t bytes, int gpu = 0);
// Whether any kernel has written to that allocation. It can be set.
bool& is_written(uint64_t address);

// For BlockRaces: who has used four bytes, and which of them. All start as zeros.
struct WordHistory {
  struct Use {
    uint32_t run;
    uint8_t bytes;
  };
  Use written;
  Use read;
};
WordHistory* history_of(uint64_t address);

}  // namespace isoline::emulator
