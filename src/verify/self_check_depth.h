#pragma once

#include <cstdint>

namespace isoline::verify {

enum class Depth : uint8_t {
  kOff,
  kQuick,  // A sample of each matrix's output channels, with some in every panel.
  kFull,   // Every weight.
};

}  // namespace isoline::verify
