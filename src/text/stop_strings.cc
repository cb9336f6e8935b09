#include "text/stop_strings.h"

#include <utility>

#include "base/strings.h"

namespace isoline::text {

std::string StopStrings::release_reasoning() {
  if (reasoning_ == Reasoning::kIfOpened && !markers_->open.starts_with(held_))
    reasoning_ = held_.starts_with(markers_->open) ? Reasoning::kOpen : Reasoning::kNone;
  size_t size = 0;
  for (; reasoning_ == Reasoning::kOpen && size < held_.size(); ++size) {
    tail_ = (tail_ + held_[size]).substr(tail_.size() == markers_->close.size() ? 1 : 0);
    in_gap_ = tail_ == markers_->close;
    if (in_gap_) reasoning_ = Reasoning::kNone;
  }
  while (in_gap_ && size < held_.size() && is_ascii_space(held_[size])) ++size;
  in_gap_ = in_gap_ && size == held_.size();
  while (reasoning_ == Reasoning::kNone && size < held_.size() && !header_.empty()) {
    const bool goes_on = header_.starts_with(held_[size]);
    header_.remove_prefix(goes_on ? 1 : header_.size());
    size += goes_on ? 1 : 0;
  }
  std::string released = held_.substr(0, size);
  held_.erase(0, size);
  return released;
}

std::string StopStrings::push(std::string_view text, bool may_stop) {
  held_ += text;
  std::string released = release_reasoning();
  if (reasoning_ != Reasoning::kNone) return released;
  if (!may_stop) return released + std::exchange(held_, {});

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
  released += held_.substr(0, safe);
  held_.erase(0, matched_ ? held_.size() : safe);
  return released;
}

}  // namespace isoline::text
