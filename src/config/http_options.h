#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace isoline::config {

struct TlsOptions {
  std::string certificate_file;         // Empty for plain HTTP.
  std::optional<std::string> key_file;  // Else it is in the certificate's file.
  std::optional<std::string> ca_file;   // For clients' certificates.
  std::optional<std::string> ciphers;
  int client_certificate = 0;  // As in Python's ssl: not asked for, optional, required.
};

struct HttpOptions {
  std::optional<std::string> host;    // Else loopback.
  uint16_t port = 8000;               // 0 takes any free one.
  std::optional<std::string> socket;  // A Unix socket, in place of those two.
  TlsOptions tls;
  std::chrono::seconds patience{60};    // For a header, a body or a write.
  std::chrono::seconds keep_alive{60};  // For the next request.
  std::chrono::seconds heartbeat{15};   // Between comments on a silent stream; 0 for none.
  std::chrono::seconds drain{30};
};

}  // namespace isoline::config
