#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

namespace isoline::hub {

// How to reach the hub, from the variables that huggingface_hub reads. Proxies are left to libcurl,
// which reads the same variables except for HTTP_PROXY in capitals.
struct Settings {
  std::string endpoint;
  std::filesystem::path cache;
  std::optional<std::string> token;
  bool offline = false;
  std::chrono::seconds metadata_timeout{};
  std::chrono::seconds stall_timeout{};
  std::optional<std::string> certificate_file;
  std::optional<std::string> certificate_folder;
  std::optional<std::string> plain_http_proxy;  // Set only where libcurl would miss it.

  static Settings from_environment();
};

}  // namespace isoline::hub
