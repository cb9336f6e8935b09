#include "checkpoint/hub/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>

#include "base/memory.h"

namespace isoline::hub {

ProgressBar::ProgressBar(std::string label, size_t total_bytes)
    : label_(std::move(label)), total_(total_bytes), terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (line_open_) std::fputc('\n', stderr);
}

void ProgressBar::update(size_t bytes_done) {
  constexpr size_t kWidth = 24;
  const bool finished = bytes_done >= total_;
  if (!finished && since_drawn_.seconds() < (terminal_ ? 0.1 : 5.0)) return;
  since_drawn_ = {};

  const size_t percent = finished ? 100 : bytes_done * 100 / total_;
  const std::string bar =
      fmt::format("{:<32} [{:<{}}] {:>3}% of {}", label_, std::string(percent * kWidth / 100, '#'),
                  kWidth, percent, format_bytes(total_));
  line_open_ = terminal_ && !finished;
  fmt::print(stderr, "{}{}{}", terminal_ ? "\r" : "", bar, line_open_ ? "" : "\n");
}

}  // namespace isoline::hub
