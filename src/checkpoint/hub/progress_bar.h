#pragma once

#include <string>

#include "base/stopwatch.h"

namespace isoline::hub {

// Shows a download on standard error: redrawn in place on a terminal, else a line now and then.
class ProgressBar {
 public:
  ProgressBar(std::string label, size_t total_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(size_t bytes_done);

 private:
  std::string label_;
  size_t total_;
  bool terminal_;
  bool line_open_ = false;
  Stopwatch since_drawn_;
};

}  // namespace isoline::hub
