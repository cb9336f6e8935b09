#include "artifact/checksum.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <vector>

#include "base/arithmetic.h"

namespace isoline::artifact {

uint64_t hash_piece(std::span<const std::byte> piece) {
  return XXH3_64bits(piece.data(), piece.size());
}

std::string join_hashes(std::span<const uint64_t> hashes) {
  return fmt::format("{:016x}", hash_piece(std::as_bytes(hashes)));
}

std::string checksum_of(std::span<const std::byte> bytes, ThreadPool& pool) {
  std::vector<uint64_t> hashes(ceil_div(bytes.size(), kPieceBytes));
  pool.for_each(hashes.size(), [&](size_t i, size_t /*thread*/) {
    const std::span<const std::byte> rest = bytes.subspan(i * kPieceBytes);
    hashes[i] = hash_piece(rest.first(std::min(kPieceBytes, rest.size())));
  });
  return join_hashes(hashes);
}

std::string checksum_of(std::string_view text) {
  ThreadPool alone(1);
  return checksum_of(std::as_bytes(std::span(text)), alone);
}

}  // namespace isoline::artifact
