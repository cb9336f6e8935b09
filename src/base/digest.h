#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace isoline {

using Digest = std::array<unsigned char, 32>;

// SHA-256, for where users' input must not collide.
class Hasher {
 public:
  Hasher();

  // Each piece is hashed with its length, so pieces cannot run together.
  Hasher& add(std::span<const std::byte> bytes);
  Hasher& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  Hasher& add(const Digest& digest) { return add(std::as_bytes(std::span(digest))); }

  Digest finish();

 private:
  std::unique_ptr<void, void (*)(void*)> context_;
};

// The first eight bytes, in hexadecimal.
std::string short_hex(const Digest& digest);

// In a time that does not tell where they differ.
bool equal_in_constant_time(const Digest& a, const Digest& b);

}  // namespace isoline
