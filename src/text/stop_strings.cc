#include "text/stop_strings.h"

namespace isoline::text {

std::string StopStrings::push(std::string_view text) {
  held_ += text;
  size_t safe = std::string::npos;
  size_t first_end = std::string::npos;
  for (const std::string& stop : stops_) {
    const size_t start = held_.find(stop);
    if (start == std::string::npos || start + stop.size() >= first_end) continue;
    first_end = start + stop.size();
    safe = keep_stop_ ? first_end : start;
    matched_ = stop;
  }

  const auto may_begin_stop = [&](size_t start) {
    for (const std::string& stop : stops_) {
      if (stop.starts_with(std::string_view(held_).substr(start))) return true;
    }
    return false;
  };
  if (!matched_) {
    safe = 0;
    while (safe < held_.size() && !may_begin_stop(safe)) ++safe;
  }
  std::string released = held_.substr(0, safe);
  held_.erase(0, matched_ ? held_.size() : safe);
  return released;
}

}  // namespace isoline::text
