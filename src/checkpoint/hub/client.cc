#include "checkpoint/hub/client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <memory>

#include "base/json.h"
#include "base/strings.h"
#include "base/version.h"

namespace isoline::hub {
namespace {

constexpr long kMaxRedirects = 10;
constexpr size_t kMaxListingBytes = size_t{64} << 20U;

std::string percent_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || kept.find(c) != std::string_view::npos;
    encoded += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

// Hashes become file names, so nothing else may pass for one.
bool is_hash(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// One request, with its redirects. libcurl sends the token to the first host only.
class Transfer {
 public:
  Transfer(const Settings& settings, std::string url) : url_(std::move(url)) {
    if (!curl_) fail("cannot start libcurl");
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_USERAGENT, fmt::format("isoline/{}", version()).c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, kMaxRedirects);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_CONNECTTIMEOUT, settings.metadata_timeout.count());
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, settings.stall_timeout.count());
    if (settings.certificate_file) set(CURLOPT_CAINFO, settings.certificate_file->c_str());
    if (settings.certificate_folder) set(CURLOPT_CAPATH, settings.certificate_folder->c_str());
    if (settings.plain_http_proxy && url_.starts_with("http://")) {
      set(CURLOPT_PROXY, settings.plain_http_proxy->c_str());
    }
    add_header("Accept-Encoding: identity");
    if (settings.token) add_header("Authorization: Bearer " + *settings.token);
  }

  template <typename T>
  void set(CURLoption option, T value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  // `subject` says what was wanted, for messages.
  void perform(std::string_view subject, std::function<void(std::string_view)> receive = {}) {
    receive_ = std::move(receive);
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_bytes);
    set(CURLOPT_WRITEDATA, this);
    const CURLcode result = curl_easy_perform(curl_.get());
    if (failure_) std::rethrow_exception(failure_);
    if (result == CURLE_OK) return;
    if (result == CURLE_HTTP_RETURNED_ERROR) report_status(subject);
    throw Unreachable(fmt::format("cannot reach {}: {}", url_,
                                  error_[0] != 0 ? error_.data() : curl_easy_strerror(result)));
  }

  long status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  // From the response at `hop` in the chain of redirects; -1 is the last.
  std::optional<std::string> header(const char* name, int hop = -1) const {
    curl_header* found = nullptr;
    if (curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, hop, &found) != CURLHE_OK) return {};
    return found->value;
  }

  // The hub describes a large file on the redirect that leads to its storage.
  std::optional<std::string> linked_header(const char* name) const {
    for (int hop = 0; hop <= kMaxRedirects; ++hop) {
      if (std::optional<std::string> value = header(name, hop)) return value;
    }
    return std::nullopt;
  }

 private:
  [[noreturn]] void report_status(std::string_view subject) const {
    std::string message = fmt::format("the hub answered {}", status());
    if (const auto code = header("X-Error-Code")) message += " (" + *code + ")";
    message += fmt::format(" for {}", subject);
    if (const auto reason = header("X-Error-Message"))
      message += fmt::format(": {}", trim(*reason, ". "));
    if (status() == 401 || status() == 403)
      fail("{}; check the name, and set HF_TOKEN if the model is private or gated", message);
    if (status() != 408 && status() != 429 && status() < 500) throw Error(message);
    const std::chrono::seconds pause = asked_pause();
    if (pause.count() > 0) message += fmt::format(", and asks to wait {} s", pause.count());
    throw Busy(message, pause);
  }

  std::chrono::seconds asked_pause() const {
    // As in "api";r=0;t=55: the requests that remain, and the seconds until there are more.
    constexpr std::string_view kSpent = ";r=0;t=";
    const std::string limit = replace_all(header("RateLimit").value_or(""), " ", "");
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    if (const size_t at = limit.find(kSpent); at != limit.npos)
      std::from_chars(limit.data() + at + kSpent.size(), limit.data() + limit.size(), seconds);
    return std::chrono::seconds(seconds);
  }

  void add_header(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  static size_t on_bytes(const char* bytes, size_t /*one*/, size_t count, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    try {
      if (self.receive_) self.receive_({bytes, count});
      return count;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  std::string url_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  std::function<void(std::string_view)> receive_;
  std::exception_ptr failure_;
};

}  // namespace

Client::Client(Settings settings, std::string repository)
    : settings_(std::move(settings)), repository_(std::move(repository)) {}

Listing Client::list(const std::string& revision) const {
  const std::string url = fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint,
                                      repository_, percent_encode(revision, "-._"));
  Transfer transfer(settings_, url);
  transfer.set(CURLOPT_TIMEOUT, settings_.metadata_timeout.count());
  std::string body;
  transfer.perform(fmt::format("{} at revision {}", repository_, revision),
                   [&](std::string_view bytes) {
                     body += bytes;
                     if (body.size() > kMaxListingBytes) {
                       fail("{} sent more than {} bytes", url, kMaxListingBytes);
                     }
                   });
  const JsonFields reply(parse_json(body, url), url);
  Listing listing{.commit = reply.require<std::string>("sha")};
  if (!is_hash(listing.commit)) reply.reject("sha", "is not a commit hash");
  for (const JsonFields& sibling : reply.list<JsonFields>("siblings")) {
    listing.files.push_back(sibling.require<std::string>("rfilename"));
  }
  return listing;
}

RemoteFile Client::describe(const std::string& commit, const std::string& file) const {
  const std::string url = url_of(commit, file);
  return with_retries([&] {
    Transfer transfer(settings_, url);
    transfer.set(CURLOPT_NOBODY, 1L);
    transfer.set(CURLOPT_TIMEOUT, settings_.metadata_timeout.count());
    try {
      transfer.perform(fmt::format("{} of {}", file, repository_));
    } catch (const Error&) {
      // The storage's answer is not needed then, and its address may be signed for GET alone.
      if (!transfer.linked_header("X-Linked-Etag") || !transfer.linked_header("X-Linked-Size"))
        throw;
    }
    const auto field = [&](const char* linked, const char* plain) {
      return transfer.linked_header(linked).value_or(transfer.header(plain).value_or(""));
    };
    const std::string etag(trim(field("X-Linked-Etag", "ETag"), "W/\""));
    const auto size = parse_number<size_t>(field("X-Linked-Size", "Content-Length"));
    if (!is_hash(etag) || !size) fail("{} did not give the file's hash and size", url);
    return RemoteFile{etag, *size};
  });
}

void Client::download(const std::string& commit, const std::string& file, size_t offset,
                      const Sink& sink) const {
  constexpr long kPartialContent = 206;
  Transfer transfer(settings_, url_of(commit, file));
  if (offset != 0) transfer.set(CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  size_t received = 0;
  transfer.perform(fmt::format("{} of {}", file, repository_), [&](std::string_view bytes) {
    sink((transfer.status() == kPartialContent ? offset : 0) + received, bytes);
    received += bytes.size();
  });
}

std::string Client::read(const std::string& commit, const std::string& file, size_t offset,
                         size_t count) const {
  struct Enough {};
  std::string start;  // From the first byte, which also suits a server that ignores ranges.
  try {
    with_retries([&] {
      start.clear();
      Transfer transfer(settings_, url_of(commit, file));
      transfer.set(CURLOPT_RANGE, fmt::format("0-{}", offset + count - 1).c_str());
      transfer.perform(fmt::format("{} of {}", file, repository_), [&](std::string_view bytes) {
        if (start.append(bytes).size() >= offset + count) throw Enough{};
      });
    });
  } catch (const Enough&) {
    return start.substr(offset, count);
  }
  fail("{} of {} ends before byte {}", file, repository_, offset + count);
}

std::string Client::url_of(const std::string& commit, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, commit,
                     percent_encode(file, "-._/"));
}

}  // namespace isoline::hub
