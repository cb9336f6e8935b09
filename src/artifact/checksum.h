#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/thread_pool.h"

// A file's checksum is the XXH3 of the XXH3s of its pieces, so that threads can share the work.
namespace isoline::artifact {

inline constexpr size_t kPieceBytes = size_t{2} << 20U;

uint64_t hash_piece(std::span<const std::byte> piece);
// As 16 hexadecimal digits.
std::string join_hashes(std::span<const uint64_t> hashes);

std::string checksum_of(std::span<const std::byte> bytes, ThreadPool& pool);
std::string checksum_of(std::string_view text);

}  // namespace isoline::artifact
