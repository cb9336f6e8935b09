#include "checkpoint/content_digest.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

namespace isoline::checkpoint {

Digest content_digest(const StoredTensors& tensors, ThreadPool& pool) {
  constexpr size_t kPieceBytes = size_t{256} << 10U;  // It stays in the cache while it is hashed.
  Hasher hasher;
  std::vector<std::pair<const StoredTensor*, size_t>> pieces;
  for (const auto& [name, tensor] : tensors) {
    hasher.add(name).add(tensor.type).add(to_string(tensor.shape));
    for (size_t at = 0; at < tensor.bytes; at += kPieceBytes) pieces.emplace_back(&tensor, at);
  }

  std::vector<XXH64_hash_t> hashes(pieces.size());
  std::vector<std::vector<std::byte>> buffers(pool.size(), std::vector<std::byte>(kPieceBytes));
  pool.for_each(pieces.size(), [&](size_t i, size_t thread) {
    const auto [tensor, at] = pieces[i];
    const auto piece = std::span(buffers[thread]).first(std::min(kPieceBytes, tensor->bytes - at));
    tensor->file->read(tensor->offset + at, piece);
    hashes[i] = XXH3_64bits(piece.data(), piece.size());
  });
  return hasher.add(std::as_bytes(std::span(hashes))).finish();
}

Digest sampled_digest(const StoredTensors& tensors) {
  constexpr size_t kSamples = 4096;
  const size_t stride = 1 + tensors.size() / kSamples;
  Hasher hasher;
  std::array<std::byte, 256> buffer{};
  size_t index = 0;
  for (const auto& [name, tensor] : tensors) {
    hasher.add(name).add(tensor.type).add(to_string(tensor.shape));
    if (index++ % stride != 0) continue;
    const auto sample = std::span(buffer).first(std::min(buffer.size(), tensor.bytes));
    tensor.file->read(tensor.offset + (tensor.bytes - sample.size()) / 2, sample);
    hasher.add(sample);
  }
  return hasher.finish();
}

}  // namespace isoline::checkpoint
