#pragma once

#include <string_view>

namespace isoline {

std::string_view version();

}  // namespace isoline
