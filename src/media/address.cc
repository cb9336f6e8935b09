#include "media/address.h"

#include <algorithm>
#include <array>

namespace isoline::media {
namespace {

struct Range {
  std::array<uint8_t, 12> start;
  size_t bits;

  bool holds(std::span<const uint8_t> address) const {
    for (size_t bit = 0; bit < bits; ++bit) {
      if (((address[bit / 8] ^ start[bit / 8]) & (0x80U >> bit % 8)) != 0) return false;
    }
    return true;
  }
};

// From IANA's registries of special-purpose addresses.
constexpr std::array kSpecial4{
    Range{{0}, 8},
    Range{{10}, 8},
    Range{{100, 64}, 10},
    Range{{127}, 8},
    Range{{168, 63, 129, 16}, 32},  // Azure's host agent, which only looks public.
    Range{{169, 254}, 16},
    Range{{172, 16}, 12},
    Range{{192, 0, 0}, 24},
    Range{{192, 0, 2}, 24},
    Range{{192, 88, 99}, 24},
    Range{{192, 168}, 16},
    Range{{198, 18}, 15},
    Range{{198, 51, 100}, 24},
    Range{{203, 0, 113}, 24},
    Range{{224}, 3},
};
constexpr std::array kSpecial6{
    Range{{0x20, 0x01}, 23},
    Range{{0x20, 0x01, 0x0D, 0xB8}, 32},
    Range{{0x20, 0x02}, 16},
    Range{{0x3F, 0xFF}, 20},
};
constexpr Range kGlobal6{{0x20}, 3};
// These end in an IPv4 address: mapped ones, and those of NAT64.
constexpr std::array kCarriers{Range{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF}, 96},
                               Range{{0x00, 0x64, 0xFF, 0x9B}, 96}};

}  // namespace

bool is_public_address(std::span<const uint8_t> address) {
  const auto holds = [&](const Range& range) { return range.holds(address); };
  if (address.size() == 4) return std::ranges::none_of(kSpecial4, holds);
  if (address.size() != 16) return false;
  if (std::ranges::any_of(kCarriers, holds)) return is_public_address(address.last(4));
  return holds(kGlobal6) && std::ranges::none_of(kSpecial6, holds);
}

}  // namespace isoline::media
