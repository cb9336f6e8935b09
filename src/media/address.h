#pragma once

#include <cstdint>
#include <span>

namespace isoline::media {

// Whether an IPv4 address of 4 bytes, or an IPv6 address of 16, is one on the open internet: not
// loopback, private, link-local, shared, multicast or reserved, nor such an address in disguise.
bool is_public_address(std::span<const uint8_t> address);

}  // namespace isoline::media
