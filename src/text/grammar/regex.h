#pragma once

#include <string_view>

#include "text/grammar/automaton.h"

namespace isoline::grammar {

enum class Match : uint8_t { kWhole, kAnywhere };

// The texts that a regular expression matches. What an automaton cannot hold, such as a
// backreference, is refused with an InputError.
Automaton compile_regex(std::string_view pattern, Match match, Budget& budget);

// The texts that hold any of `words`.
Automaton containing(std::span<const std::string> words, Budget& budget);

}  // namespace isoline::grammar
