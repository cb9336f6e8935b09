#include "server/http/request_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "api/errors.h"
#include "base/strings.h"

namespace isoline::server {

namespace http = boost::beast::http;

namespace {

// Beast passes over any other coding, and would take the body for the next request.
void check_coding(const http::fields& fields) {
  for (const auto& field : fields) {
    if (field.name() == http::field::transfer_encoding &&
        !boost::beast::iequals(field.value(), "chunked")) {
      throw api::StatusError(400, "the only Transfer-Encoding that is read is chunked");
    }
  }
}

}  // namespace

struct RequestReader::Parser : http::request_parser<http::string_body> {};

RequestReader::RequestReader() : parser_(std::make_unique<Parser>()) {
  parser_->header_limit(kMaxHeaderBytes);
  parser_->body_limit(kMaxBodyBytes);
}

RequestReader::~RequestReader() = default;

size_t RequestReader::read(std::string& input) {
  // Some clients end a body with a line break that they do not count.
  if (!parser_->got_some()) input.erase(0, input.find_first_not_of("\r\n"));
  if (input.empty()) return 0;
  const bool in_header = !has_header();
  boost::beast::error_code error;
  const size_t taken = parser_->put(boost::asio::const_buffer(input.data(), input.size()), error);
  input.erase(0, taken);
  if (error == http::error::body_limit) {
    throw api::StatusError(
        413, fmt::format("the request body is over the limit of {} bytes", kMaxBodyBytes));
  }
  // Beast's limit leaves out the lines that it has taken, a chunk's size line and the trailer.
  header_bytes_ = in_header ? header_bytes_ + taken : 0;
  const bool is_incomplete = error == http::error::need_more;
  const size_t least_bytes = header_bytes_ + (is_incomplete ? input.size() + 1 : 0);
  if (error == http::error::header_limit || least_bytes > kMaxHeaderBytes) {
    throw api::StatusError(
        431, fmt::format("the request header is over the limit of {} bytes", kMaxHeaderBytes));
  }
  if (error && !is_incomplete)
    throw api::StatusError(400, "the request is not valid HTTP: " + error.message());
  if (in_header && has_header()) check_coding(parser_->get());
  return taken;
}

bool RequestReader::has_header() const { return parser_->is_header_done(); }
bool RequestReader::is_done() const { return parser_->is_done(); }
bool RequestReader::is_http_11() const { return parser_->get().version() >= 11; }
bool RequestReader::keeps_alive() const { return parser_->get().keep_alive(); }
std::string RequestReader::take_body() { return std::move(parser_->get().body()); }

std::optional<size_t> RequestReader::announced_length() const {
  if (parser_->chunked()) return std::nullopt;
  return parser_->content_length().value_or(0);
}

HttpRequest RequestReader::head() const {
  const auto& message = parser_->get();
  const std::string target(message.target());
  HttpRequest request{.method = std::string(message.method_string()),
                      .path = target.substr(0, target.find('?'))};
  request.query = target.substr(std::min(request.path.size() + 1, target.size()));
  for (const auto& field : message) {
    request.headers.emplace(ascii_lower(std::string(field.name_string())),
                            std::string(field.value()));
  }
  request.id = request.header("x-request-id");
  const auto is_printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (request.id.empty() || request.id.size() > kMaxIdBytes ||
      !std::ranges::all_of(request.id, is_printable)) {
    request.headers.erase("x-request-id");
    request.id = random_hex();
  }
  return request;
}

std::string reason_phrase(int status) {
  return std::string(http::obsolete_reason(static_cast<http::status>(status)));
}

}  // namespace isoline::server
