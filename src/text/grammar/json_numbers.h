#pragma once

#include <optional>
#include <string>

#include "text/grammar/automaton.h"

namespace isoline::grammar {

// What a schema asks of a number. Limits are decimals without an exponent, so they are exact.
struct NumberRules {
  struct Limit {
    std::string value;
    bool is_upper;
    bool is_exclusive;
  };

  bool integer = false;
  std::vector<Limit> limits;
  std::vector<std::string> multiples_of;
};

std::string as_decimal(double number);

// The numbers that keep the rules. Those with a limit or a divisor are written without an exponent.
Automaton json_numbers(const NumberRules& rules, Budget& budget);

}  // namespace isoline::grammar
