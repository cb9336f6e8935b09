#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace isoline::media {

inline constexpr size_t kMaxFetchedBytes = size_t{128} << 20U;
inline constexpr size_t kMaxRedirects = 5;

struct FetchRules {
  std::optional<std::string> local_folder;  // Without one, no file may be read.
  std::vector<std::string> domains;         // In lower case. Empty for any.
  bool private_addresses = false;
  bool redirects = true;
};

// The bytes of a data, http, https or file URL. Throws an InputError with the reason.
std::string fetch(const std::string& url, const FetchRules& rules,
                  std::chrono::milliseconds timeout);

// A regular file, within the limit.
std::string read_media_file(const std::string& path);

}  // namespace isoline::media
