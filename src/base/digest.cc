#include "base/digest.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>

#include "base/error.h"

namespace isoline {
namespace {

EVP_MD_CTX* as_context(void* context) { return static_cast<EVP_MD_CTX*>(context); }

}  // namespace

Hasher::Hasher()
    : context_(EVP_MD_CTX_new(), [](void* context) { EVP_MD_CTX_free(as_context(context)); }) {
  if (!context_ || EVP_DigestInit_ex(as_context(context_.get()), EVP_sha256(), nullptr) != 1) {
    fail("OpenSSL has no SHA-256");
  }
}

Hasher& Hasher::add(std::span<const std::byte> bytes) {
  const uint64_t size = bytes.size();
  EVP_DigestUpdate(as_context(context_.get()), &size, sizeof size);
  EVP_DigestUpdate(as_context(context_.get()), bytes.data(), bytes.size());
  return *this;
}

Digest Hasher::finish() {
  Digest digest{};
  EVP_DigestFinal_ex(as_context(context_.get()), digest.data(), nullptr);
  return digest;
}

std::string short_hex(const Digest& digest) {
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(8), ""));
}

bool equal_in_constant_time(const Digest& a, const Digest& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace isoline
