#pragma once

#include <cstdint>

namespace isoline {

using TokenId = int32_t;

}  // namespace isoline
