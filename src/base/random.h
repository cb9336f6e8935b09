#pragma once

#include <cstdint>
#include <string_view>

namespace isoline {

// A counter-based generator: a draw depends on the key and the counter, never on earlier draws.
class RandomStream {
 public:
  explicit constexpr RandomStream(uint64_t seed) : key_(scramble(seed + kGoldenRatio)) {}

  explicit constexpr RandomStream(std::string_view name) : key_(kGoldenRatio) {
    for (const char c : name) key_ = scramble(key_ + static_cast<unsigned char>(c));
  }

  constexpr uint64_t bits(uint64_t counter) const {
    return scramble(key_ + counter * kGoldenRatio);
  }

  // In [0, 1).
  constexpr double uniform(uint64_t counter) const {
    return static_cast<double>(bits(counter) >> 11U) * 0x1p-53;
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9E37'79B9'7F4A'7C15ULL;

  // SplitMix64's output function.
  static constexpr uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xBF58'476D'1CE4'E5B9ULL;
    x = (x ^ (x >> 27U)) * 0x94D0'49BB'1331'11EBULL;
    return x ^ (x >> 31U);
  }

  uint64_t key_;
};

}  // namespace isoline
