#include "config/values.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/environment.h"
#include "base/json_fields.h"
#include "base/strings.h"
#include "config/flag.h"

namespace isoline::config {

namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string plain_numeral(std::string_view text) {
  const auto is_digit = [&](size_t at) {
    return at < text.size() && text[at] >= '0' && text[at] <= '9';
  };
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_plus = i == 0 && text[0] == '+' && (is_digit(1) || text.starts_with("+."));
    const bool is_separator = text[i] == '_' && is_digit(i - 1) && is_digit(i + 1);
    if (!is_plus && !is_separator) plain += text[i];
  }
  return plain;
}

std::optional<size_t> parse_suffixed(const std::string& text) {
  constexpr std::string_view kSuffixes = "kmgtKMGT";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  double unit = 1;
  std::string_view digits = text;
  if (suffix != std::string_view::npos) {
    for (size_t i = 0; i <= suffix % 4; ++i) unit *= suffix < 4 ? 1000 : 1024;
    digits.remove_suffix(1);
  }
  const double exact = parse_number<double>(plain_numeral(digits)).value_or(-1) * unit;
  const double size = std::round(exact);
  const bool is_whole = size >= 0 && size <= 0x1p53 && std::abs(size - exact) < 1e-3;
  return is_whole ? std::optional(static_cast<size_t>(size)) : std::nullopt;
}

size_t parse_size(const std::string& text, size_t least, size_t most) {
  const std::optional<size_t> size = parse_suffixed(text);
  if (size && *size >= least && *size <= most) return *size;
  reject("must be a whole number from {} to {}, not '{}'", least, most, text);
}

int64_t parse_integer(const std::string& text, int64_t least, int64_t most) {
  const std::optional<int64_t> number = parse_number<int64_t>(plain_numeral(text));
  if (!number) reject("must be a whole number, not '{}'", text);
  if (*number < least) reject("must be at least {}, not {}", least, *number);
  if (*number > most) reject("must be at most {}, not {}", most, *number);
  return *number;
}

double parse_real(const std::string& text) {
  const std::optional<double> number = parse_number<double>(plain_numeral(text));
  if (!number || !std::isfinite(*number)) reject("must be a number, not '{}'", text);
  return *number;
}

log::Level parse_log_level(const std::string& text) {
  using enum log::Level;
  return parse_choice<log::Level>(ascii_lower(text), {{"debug", kInfo},
                                                      {"info", kInfo},
                                                      {"warning", kWarning},
                                                      {"warn", kWarning},
                                                      {"error", kError},
                                                      {"critical", kError}});
}

std::string parse_object(const std::string& text) {
  JsonFields::parse(text, "has a value that");
  return text;
}

void from_variable(const char* name, const std::function<void(const std::string&)>& parse) {
  try {
    if (const std::optional<std::string> value = environment({name})) parse(*value);
  } catch (const InputError& error) {
    fail("{} {}", name, error.what());
  }
}

void refuse_if_empty(const char* variable) {
  const char* value = std::getenv(variable);
  if (value != nullptr && trim(value).empty())
    throw UsageError(fmt::format("{} is set but empty; give it a value, or unset it", variable));
}

std::string suggestion(std::string_view typed, const std::vector<std::string>& names) {
  constexpr size_t kLongest = 100;
  if (typed.size() > kLongest || names.empty()) return "";
  const auto distance = [&](const std::string& name) { return edit_distance(typed, name); };
  const std::string& nearest = *std::ranges::min_element(names, {}, distance);
  return distance(nearest) <= typed.size() / 3 + 1 ? fmt::format("; did you mean {}?", nearest)
                                                   : "";
}

}  // namespace isoline::config
