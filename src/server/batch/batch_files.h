#pragma once

#include <fstream>
#include <optional>
#include <string>

#include "base/file.h"

// The JSON lines of a batch job. Neither file is ever in memory whole.
namespace isoline::server {

class BatchInput {
 public:
  struct Line {
    size_t number;     // From 1.
    std::string text;  // Only its start, if it is too long.
    bool is_too_long = false;
  };

  explicit BatchInput(const std::string& path);

  std::optional<Line> next();  // It passes over blank lines.
  // Known unless the file is a pipe.
  std::optional<size_t> total() const { return total_; }

 private:
  std::string path_;
  std::ifstream file_;
  size_t lines_ = 0;
  std::optional<size_t> total_;
};

// Results are appended in the input's order, so those of an earlier run are a start of them.
class BatchOutput {
 public:
  explicit BatchOutput(const std::string& path);

  // Whether the next line that an earlier run wrote is the result with this id. After the last, it
  // drops any part of a line. Fails if the file has something else, and leaves that alone.
  bool has_next(const std::string& id);
  // Fails likewise if there are more lines.
  void check_ended();
  void append(const std::string& line);

 private:
  [[noreturn]] void refuse() const;

  std::string path_;
  std::optional<File> lock_;  // Of a regular file.
  std::ifstream earlier_;
  size_t kept_bytes_ = 0;
  size_t kept_lines_ = 0;
  std::ofstream file_;
};

}  // namespace isoline::server
