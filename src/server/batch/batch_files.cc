#include "server/batch/batch_files.h"

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "server/http/http.h"

namespace isoline::server {

BatchInput::BatchInput(const std::string& path) : path_(path), file_(path, std::ios::binary) {
  if (!file_) fail("cannot open {}: {}", path, std::strerror(errno));
  if (std::filesystem::is_directory(path)) fail("{} is a folder", path);
  if (!std::filesystem::is_regular_file(path)) return;
  for (total_ = 0; next();) ++*total_;
  file_.clear();
  file_.seekg(0);
  lines_ = 0;
}

std::optional<BatchInput::Line> BatchInput::next() {
  while (file_.peek() != EOF) {
    Line line{++lines_};
    for (bool goes_on = true; goes_on;) {
      std::array<char, size_t{1} << 14U> piece;
      file_.getline(piece.data(), piece.size());
      goes_on = file_.rdstate() == std::ios::failbit;  // The piece is full.
      if (!line.is_too_long)
        line.text.append(piece.data(), file_.gcount() - (file_.good() ? 1 : 0));
      line.is_too_long = line.text.size() > kMaxBodyBytes;
      if (goes_on) file_.clear();
    }
    if (line.number == 1 && is_utf16(line.text))
      fail("{} is saved as UTF-16; save it as UTF-8", path_);
    if (line.text.starts_with("\xEF\xBB\xBF")) line.text.erase(0, 3);
    line.text = trim(line.text);
    if (!line.text.empty()) return line;
  }
  if (file_.bad()) fail("cannot read {}", path_);
  return std::nullopt;
}

BatchOutput::BatchOutput(const std::string& path)
    : path_(path), file_(path, std::ios::binary | std::ios::app) {
  if (!file_) fail("cannot open {}: {}", path, std::strerror(errno));
  if (!std::filesystem::is_regular_file(path)) return;
  if (!lock_.emplace(path, File::Mode::kAppend).try_lock()) fail("another run is writing {}", path);
  earlier_.open(path, std::ios::binary);
}

bool BatchOutput::has_next(const std::string& id) {
  if (!earlier_.is_open()) return false;
  const std::string start = fmt::format(R"({{"id":"{}",)", id);
  std::string found(start.size(), '\0');
  found.resize(earlier_.read(found.data(), std::ssize(found)).gcount());
  if (!start.starts_with(found)) refuse();
  const size_t rest = earlier_.ignore(std::numeric_limits<std::streamsize>::max(), '\n').gcount();
  if (earlier_.good()) {
    kept_bytes_ += found.size() + rest;
    ++kept_lines_;
    return true;
  }
  if (earlier_.bad()) fail("cannot read {}", path_);
  earlier_.close();
  std::filesystem::resize_file(path_, kept_bytes_);
  return false;
}

void BatchOutput::check_ended() {
  if (earlier_.is_open() && earlier_.peek() != EOF) refuse();
}

void BatchOutput::refuse() const {
  fail(
      "line {} of {} is not a result of this input, model and settings; delete that file, or name "
      "another",
      kept_lines_ + 1, path_);
}

void BatchOutput::append(const std::string& line) {
  if (!(file_ << line << '\n' << std::flush))
    fail("cannot write {}: {}", path_, std::strerror(errno));
}

}  // namespace isoline::server
