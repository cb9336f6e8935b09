#include "media/address.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>

namespace isoline::media {
namespace {

bool is_public(const char* text) {
  std::array<uint8_t, 16> bytes{};
  if (inet_pton(AF_INET, text, bytes.data()) == 1) return is_public_address({bytes.data(), 4});
  EXPECT_EQ(inet_pton(AF_INET6, text, bytes.data()), 1) << text;
  return is_public_address(bytes);
}

TEST(Address, BothEndsOfEachSpecialRangeAreRefusedAndItsNeighboursAreNot) {
  for (const auto& [before, first, last, after] : std::vector<std::array<const char*, 4>>{
           {"9.255.255.255", "10.0.0.0", "10.255.255.255", "11.0.0.0"},
           {"100.63.255.255", "100.64.0.0", "100.127.255.255", "100.128.0.0"},
           {"126.255.255.255", "127.0.0.0", "127.255.255.255", "128.0.0.0"},
           {"169.253.255.255", "169.254.0.0", "169.254.255.255", "169.255.0.0"},
           {"172.15.255.255", "172.16.0.0", "172.31.255.255", "172.32.0.0"},
           {"191.255.255.255", "192.0.0.0", "192.0.0.255", "192.0.1.0"},
           {"192.167.255.255", "192.168.0.0", "192.168.255.255", "192.169.0.0"},
           {"198.17.255.255", "198.18.0.0", "198.19.255.255", "198.20.0.0"},
           {"223.255.255.255", "224.0.0.0", "0.255.255.255", "1.0.0.0"},
           {"2001:db7:ffff::", "2001:db8::", "2001:db8:ffff::", "2001:db9::"},
           {"2000::", "2001::", "2001:1ff:ffff::", "2001:200::"},
       }) {
    EXPECT_TRUE(is_public(before) && is_public(after)) << first;
    EXPECT_FALSE(is_public(first) || is_public(last)) << first;
  }
}

TEST(Address, OfIpv6OnlyGlobalUnicastIsPublic) {
  for (const char* text : {"::", "::1", "fc00::1", "fdff::1", "fe80::1", "fec0::1", "ff02::1"}) {
    EXPECT_FALSE(is_public(text)) << text;
  }
  EXPECT_FALSE(is_public_address({}));
}

TEST(Address, OneInsideAnotherIsJudgedAsItself) {
  for (const char* text : {"::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "::10.0.0.1", "2002:a00:1::"}) {
    EXPECT_FALSE(is_public(text)) << text;
  }
  EXPECT_TRUE(is_public("::ffff:11.0.0.0") && is_public("64:ff9b::11.0.0.0"));
}

}  // namespace
}  // namespace isoline::media
