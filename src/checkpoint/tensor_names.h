#pragma once

#include <string>
#include <string_view>

namespace isoline::checkpoint {

// Some families were published under other names than their modules have in transformers 5. This
// gives the latter, for a tensor or a module.
std::string modern_name(std::string_view stored);

}  // namespace isoline::checkpoint
