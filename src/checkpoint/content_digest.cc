#include "checkpoint/content_digest.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "base/arithmetic.h"

namespace isoline::checkpoint {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 10U;  // It stays in the cache while it is hashed.

}  // namespace

void ContentDigest::read(std::string_view prefix, ThreadPool& pool) {
  struct Piece {
    const StoredTensor* tensor;
    size_t at;
    uint64_t* hash;
  };
  std::vector<Piece> pieces;
  for (auto next = tensors_.lower_bound(prefix);
       next != tensors_.end() && next->first.starts_with(prefix); ++next) {
    const auto& [name, tensor] = *next;
    if (hashes_.contains(name)) continue;
    std::vector<uint64_t>& hashes = hashes_[name] =
        std::vector<uint64_t>(ceil_div(tensor.bytes, kPieceBytes));
    for (size_t i = 0; i < hashes.size(); ++i)
      pieces.push_back({&tensor, i * kPieceBytes, &hashes[i]});
  }
  buffers_.resize(pool.size() * kPieceBytes);
  pool.for_each(pieces.size(), [&](size_t i, size_t thread) {
    const auto [tensor, at, hash] = pieces[i];
    const auto piece = std::span(buffers_).subspan(thread * kPieceBytes,
                                                   std::min(kPieceBytes, tensor->bytes - at));
    tensor->file->read(tensor->offset + at, piece);
    *hash = XXH3_64bits(piece.data(), piece.size());
  });
}

void ContentDigest::evict(std::string_view prefix) const {
  for (auto next = tensors_.lower_bound(prefix);
       next != tensors_.end() && next->first.starts_with(prefix); ++next) {
    next->second.file->evict(next->second.offset, next->second.bytes);
  }
}

Digest ContentDigest::finish(ThreadPool& pool) {
  read("", pool);
  Hasher hasher;
  for (const auto& [name, tensor] : tensors_) {
    hasher.add(name).add(tensor.type).add(to_string(tensor.shape));
    hasher.add(std::as_bytes(std::span(hashes_[name])));
  }
  return hasher.finish();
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
