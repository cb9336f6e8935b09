#pragma once

#include <array>

#include "text/reply_parser.h"

namespace isoline::text {

// What gives a reply its structure. These count as text even where a tokenizer calls them special.
inline constexpr std::array kMarkers{kThinkOpen, kThinkClose, kCallOpen, kCallClose};

}  // namespace isoline::text
