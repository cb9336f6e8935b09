#include "media/fetch.h"

#include <curl/curl.h>
#include <netinet/in.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "base/cancellation.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "base/version.h"
#include "media/address.h"

namespace isoline::media {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

[[noreturn]] void refuse_size() {
  reject("it is larger than the limit of {} bytes", kMaxFetchedBytes);
}

std::string read_data(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == url.npos || !ascii_lower(url.substr(0, comma)).ends_with(";base64")) {
    reject("a data URL must have the form data:TYPE;base64,DATA");
  }
  std::optional<std::string> bytes = from_base64(url.substr(comma + 1));
  if (!bytes) reject("its data is not valid base64");
  return *std::move(bytes);
}

// As libcurl will read it, so that what is checked is what is fetched.
class Url {
 public:
  explicit Url(const std::string& text) {
    if (text.find('\0') != std::string::npos ||
        curl_url_set(get(), CURLUPART_URL, text.c_str(),
                     CURLU_NON_SUPPORT_SCHEME | CURLU_ALLOW_SPACE | CURLU_URLENCODE) != CURLUE_OK) {
      reject("it is not a valid data, http, https or file URL");
    }
  }

  CURLU* get() const { return handle_.get(); }
  std::string part(CURLUPart which) const {
    char* text = nullptr;
    curl_url_get(get(), which, &text, which == CURLUPART_PATH ? CURLU_URLDECODE : 0);
    const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
    return text != nullptr ? text : "";
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
};

// Links are followed first. The message is the same whether or not a file outside exists.
std::string read_local(const fs::path& path, const FetchRules& rules) {
  if (!rules.local_folder) reject("a file URL needs --allowed-local-media-path");
  std::error_code missing;
  const fs::path real = fs::canonical(path, missing);
  const fs::path folder = fs::canonical(*rules.local_folder);
  if (missing || std::ranges::mismatch(folder, real).in1 != folder.end()) {
    reject("there is no such file under --allowed-local-media-path");
  }
  return read_media_file(real);
}

// One request, without its redirects.
class Transfer {
 public:
  Transfer(const Url& url, const FetchRules& rules, Clock::duration time) : rules_(rules) {
    const auto set = [&](CURLoption option, auto value) {
      curl_easy_setopt(curl_.get(), option, value);
    };
    const long milliseconds = std::chrono::ceil<std::chrono::milliseconds>(time).count();
    set(CURLOPT_CURLU, url.get());
    set(CURLOPT_USERAGENT, fmt::format("isoline/{}", version()).c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_PROXY, "");  // Behind a proxy, the address that it reaches could not be checked.
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_TIMEOUT_MS, std::max(milliseconds, 1L));
    set(CURLOPT_QUICK_EXIT, 1L);  // Else a timeout still waits for the name to be resolved.
    if (const auto file = environment({"SSL_CERT_FILE"})) set(CURLOPT_CAINFO, file->c_str());
    if (const auto folder = environment({"SSL_CERT_DIR"})) set(CURLOPT_CAPATH, folder->c_str());
    set(CURLOPT_MAXFILESIZE_LARGE, curl_off_t{kMaxFetchedBytes});
    set(CURLOPT_OPENSOCKETFUNCTION, &Transfer::open_socket);
    set(CURLOPT_OPENSOCKETDATA, this);
    set(CURLOPT_WRITEFUNCTION, &Transfer::receive);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, &Transfer::should_stop);
    set(CURLOPT_NOPROGRESS, 0L);
    const CURLcode result = curl_easy_perform(curl_.get());
    throw_if_cancelled();
    if (result == CURLE_FILESIZE_EXCEEDED || result == CURLE_WRITE_ERROR) refuse_size();
    if (result == CURLE_COULDNT_CONNECT && met_private_address_) {
      reject("its host has no public address; --allow-private-media-addresses would allow that");
    }
    if (result != CURLE_OK) reject("it cannot be fetched: {}", curl_easy_strerror(result));
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    const char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next != nullptr) redirect = next;
  }

  long status = 0;
  std::string body;
  std::optional<std::string> redirect;

 private:
  // The address is checked here, where it is the one connected to, since a name can be made to
  // resolve differently each time.
  static curl_socket_t open_socket(void* opaque, curlsocktype /*purpose*/, curl_sockaddr* to) {
    auto& self = *static_cast<Transfer*>(opaque);
    const auto* start = reinterpret_cast<const uint8_t*>(&to->addr);
    std::span<const uint8_t> address;
    if (to->family == AF_INET) address = {start + offsetof(sockaddr_in, sin_addr), 4};
    if (to->family == AF_INET6) address = {start + offsetof(sockaddr_in6, sin6_addr), 16};
    if (self.rules_.private_addresses || is_public_address(address)) {
      return ::socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
    }
    self.met_private_address_ = true;
    return CURL_SOCKET_BAD;
  }

  static int should_stop(void* /*opaque*/, curl_off_t /*to_receive*/, curl_off_t /*received*/,
                         curl_off_t /*to_send*/, curl_off_t /*sent*/) {
    return CancellationScope::is_cancelled() ? 1 : 0;
  }

  static size_t receive(const char* bytes, size_t /*one*/, size_t count, void* opaque) {
    std::string& held = static_cast<Transfer*>(opaque)->body;
    if (held.size() + count > kMaxFetchedBytes) return 0;
    held.append(bytes, count);
    return count;
  }

  const FetchRules& rules_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
  bool met_private_address_ = false;
};

std::string download(std::string address, const FetchRules& rules, Clock::time_point deadline) {
  for (size_t redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const Url url(address);
    const std::string scheme = url.part(CURLUPART_SCHEME);
    if (scheme != "http" && scheme != "https") reject("the scheme '{}' is not fetched", scheme);
    const std::string host = ascii_lower(url.part(CURLUPART_HOST));
    if (!rules.domains.empty() && std::ranges::count(rules.domains, host) == 0) {
      reject("the host '{:.255}' is not among --allowed-media-domains", host);
    }
    Transfer transfer(url, rules, deadline - Clock::now());
    if (transfer.status == 200) return std::move(transfer.body);
    if (!transfer.redirect) reject("its server answered {}", transfer.status);
    if (!rules.redirects) reject("it redirects, which VLLM_MEDIA_URL_ALLOW_REDIRECTS forbids");
    address = *transfer.redirect;
  }
  reject("it redirects more than {} times", kMaxRedirects);
}

}  // namespace

std::string read_media_file(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) reject("there is no such file");
  try {
    const File file(path);
    if (file.size() > kMaxFetchedBytes) refuse_size();
    std::string bytes(file.size(), '\0');
    file.read(0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

std::string fetch(const std::string& url, const FetchRules& rules,
                  std::chrono::milliseconds timeout) {
  const std::string start = ascii_lower(url.substr(0, 5));
  if (start == "data:") return read_data(url);
  if (start == "file:") return read_local(Url(url).part(CURLUPART_PATH), rules);
  return download(url, rules, Clock::now() + timeout);
}

}  // namespace isoline::media
