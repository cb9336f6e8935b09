#include "cli/values.h"

#include <cmath>

#include "base/strings.h"

namespace isoline::cli {

size_t parse_size(const std::string& text, size_t least, size_t most) {
  constexpr std::string_view kSuffixes = "kmgtKMGT";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  double unit = 1;
  std::string_view digits = text;
  if (suffix != std::string_view::npos) {
    for (size_t i = 0; i <= suffix % 4; ++i) unit *= suffix < 4 ? 1000 : 1024;
    digits.remove_suffix(1);
  }
  const double exact = parse_number<double>(digits).value_or(-1) * unit;
  const double size = std::round(exact);
  if (size >= static_cast<double>(least) && size <= static_cast<double>(most) &&
      std::abs(size - exact) < 1e-3) {
    return static_cast<size_t>(size);
  }
  reject("must be a whole number from {} to {}, not '{}'", least, most, text);
}

int64_t parse_integer(const std::string& text, int64_t least, int64_t most) {
  const std::optional<int64_t> number = parse_number<int64_t>(text);
  if (!number) reject("must be a whole number, not '{}'", text);
  if (*number < least) reject("must be at least {}, not {}", least, *number);
  if (*number > most) reject("must be at most {}, not {}", most, *number);
  return *number;
}

double parse_real(const std::string& text) {
  const std::optional<double> number = parse_number<double>(text);
  if (!number || !std::isfinite(*number)) reject("must be a number, not '{}'", text);
  return *number;
}

}  // namespace isoline::cli
