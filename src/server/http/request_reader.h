#pragma once

#include <memory>

#include "server/http/http.h"

namespace isoline::server {

// Parses one request. Throws a StatusError at what is not HTTP, or is over a limit.
class RequestReader {
 public:
  RequestReader();
  RequestReader(const RequestReader&) = delete;
  RequestReader& operator=(const RequestReader&) = delete;
  ~RequestReader();

  // Takes what it can from the front of `input`, stopping after the header. Returns how much.
  size_t read(std::string& input);

  bool has_header() const;
  bool is_done() const;

  // As much of it as has been read.
  HttpRequest head() const;
  // These need the header.
  std::optional<size_t> announced_length() const;
  bool is_http_11() const;
  bool keeps_alive() const;

  std::string take_body();

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
  size_t header_bytes_ = 0;
};

std::string reason_phrase(int status);

}  // namespace isoline::server
