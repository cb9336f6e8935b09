#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace isoline::emulator {

// How well a kernel's accesses suit the hardware. Each figure is beside the least it could be.
struct Traffic {
  size_t shared_passes = 0;  // More than the least means bank conflicts.
  size_t least_shared_passes = 0;
  size_t sectors = 0;  // Of 32 bytes of global memory. More means uncoalesced accesses.
  size_t least_sectors = 0;
};

// Gathers a warp's accesses into instructions: the lanes' n-th accesses from one place in the code.
class TrafficMeter {
 public:
  void record(bool is_shared, const void* site, uint32_t lane, uint64_t address, uint32_t bytes);
  // When the whole warp has stopped.
  void settle(Traffic& traffic);

 private:
  struct Access {
    uint64_t address;
    uint32_t bytes;
  };
  using Lanes = std::array<std::vector<Access>, 32>;

  std::map<std::pair<bool, const void*>, Lanes> sites_;
};

}  // namespace isoline::emulator
