#pragma once

#include <optional>
#include <string_view>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"

// The sets of characters that regular expressions have names for.
namespace isoline::grammar {

// Such as 'd', for \d.
std::optional<CharSet> escaped_class(char32_t letter);
// Such as "alpha", for [:alpha:].
std::optional<CharSet> posix_class(std::string_view name);
// Such as "L" or "Script=Greek", for \p{...}.
std::optional<CharSet> unicode_class(std::string_view name, Budget& budget);

CharSet with_both_cases(const CharSet& set, Budget& budget);

}  // namespace isoline::grammar
