#include "checkpoint/hub/settings.h"

#include <algorithm>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"

namespace isoline::hub {
namespace {

namespace fs = std::filesystem;

// Replaces a leading ~, and each $NAME or ${NAME} that is set.
fs::path expand(std::string path) {
  constexpr const char* kWord = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  if (path == "~" || path.starts_with("~/"))
    path = environment({"HOME"}).value_or(".") + path.substr(1);
  for (size_t at = path.find('$'); at != path.npos; at = path.find('$', at)) {
    const size_t brace = path[at + 1] == '{' ? 1 : 0;
    const size_t start = at + 1 + brace;
    const size_t end = std::min(path.find_first_not_of(kWord, start), path.size());
    const char* value = std::getenv(path.substr(start, end - start).c_str());
    const bool replaced = value != nullptr && (brace == 0 || path[end] == '}');
    if (replaced) path = path.substr(0, at) + value + path.substr(end + brace);
    at += replaced ? std::string_view(value).size() : 1;
  }
  return path;
}

std::chrono::seconds timeout_from(const char* variable) {
  constexpr long kOneDay = 86'400;
  const std::string text = environment({variable}).value_or("10");
  const std::optional<long> seconds = parse_number<long>(text);
  if (!seconds) fail("{} must be a whole number of seconds, not '{}'", variable, text);
  return std::chrono::seconds(std::clamp(*seconds, 1L, kOneDay));
}

std::optional<std::string> find_token(const fs::path& home) {
  if (is_on(environment({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}).value_or(""))) return std::nullopt;
  std::optional<std::string> token = environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = expand(environment({"HF_TOKEN_PATH"}).value_or(home / "token"));
  std::error_code unreadable;
  if (!token && fs::is_regular_file(file, unreadable)) token = read_text_file(file);
  if (!token || trim(*token).empty()) return std::nullopt;
  token = std::string(trim(*token));
  if (token->find_first_of(kAsciiSpace) != std::string::npos) {
    fail("the Hugging Face token contains white space");
  }
  return token;
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home =
      expand(environment({"HF_HOME"})
                 .value_or(environment({"XDG_CACHE_HOME"}).value_or("~/.cache") + "/huggingface"));
  return {
      .endpoint =
          std::string(trim(environment({"HF_ENDPOINT"}).value_or("https://huggingface.co"), "/")),
      .cache =
          expand(environment({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(home / "hub")),
      .token = find_token(home),
      .offline = is_on(environment({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}).value_or("")),
      .metadata_timeout = timeout_from("HF_HUB_ETAG_TIMEOUT"),
      .stall_timeout = timeout_from("HF_HUB_DOWNLOAD_TIMEOUT"),
      .certificate_file = environment({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .certificate_folder = environment({"SSL_CERT_DIR"}),
      .plain_http_proxy = environment({"http_proxy"}) ? std::nullopt : environment({"HTTP_PROXY"}),
  };
}

}  // namespace isoline::hub
