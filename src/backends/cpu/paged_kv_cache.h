#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "backends/cpu/panels.h"
#include "backends/interface/state_layout.h"
#include "backends/interface/step.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "graph/cache_groups.h"

namespace isoline::backends::cpu {

// The paged cache. For each layer and head a block holds two small matrices in the layout of
// weights, so attention runs on the same matmul kernel: keys with tokens as channels, and values
// with tokens as depth. A block is contiguous, so only the blocks in use take memory.
// In an int8 cache each of the two is followed by its tokens' scales. A block may hold a part of a
// recurrent state instead.
class PagedKvCache {
 public:
  static_assert(kBlockTokens == kPanelWidth && kBlockTokens == kRunLength &&
                StateLayout::kColumnUnit == kStateColumnUnit);

  struct Head {
    Panels keys;
    Panels values;
    uint64_t* broken;  // A bit for each token whose E4M3 key or value holds a NaN.

    void mark(size_t slot, bool is_broken) const {
      *broken = (*broken & ~(uint64_t{1} << slot)) | (uint64_t{is_broken} << slot);
    }
  };

  // A recurrent state takes at most `state_blocks`, unless that is 0.
  PagedKvCache(const graph::Graph& graph, DType dtype, size_t blocks, size_t state_blocks)
      : layers_(graph.caches),
        groups_(graph.cache_groups.size()),
        dtype_(dtype),
        bytes_(graph,
               [this](const graph::KvCache& layer) {
                 const Head head = shape_of(layer);
                 return layer.heads * (bytes_of(head.keys) + bytes_of(head.values));
               }),
        heads_(graph, std::mem_fn(&graph::KvCache::heads)),
        states_(StateLayout::within(graph.states, bytes_.size, state_blocks)) {
    memory_ = PageBuffer(blocks * block_bytes());
    marks_ = PageBuffer(blocks * heads_.size * sizeof(uint64_t));
  }

  size_t block_bytes() const { return states_.block_bytes(); }
  const StateLayout& states() const { return states_; }

  float* at(std::span<const BlockId> state, const StateLayout::Piece& piece) const {
    return reinterpret_cast<float*>(start_of(state[piece.block]) + piece.offset);
  }

  Head at(const Chunk& chunk, size_t position, size_t layer, size_t head) const {
    const BlockId block = chunk.block_at(position, layers_[layer].group, groups_);
    Head result = shape_of(layers_[layer]);
    const size_t key_bytes = bytes_of(result.keys);
    result.keys.data =
        start_of(block) + bytes_.offsets[layer] + head * (key_bytes + bytes_of(result.values));
    result.values.data = result.keys.data + key_bytes;
    result.broken = marks_.as<uint64_t>() + block * heads_.size + heads_.offsets[layer] + head;
    return result;
  }

  void copy(const BlockCopy& blocks, ThreadPool& pool) const {
    if (blocks.from == blocks.to) return;
    constexpr size_t kTaskBytes = size_t{1} << 16U;
    pool.for_each(ceil_div(block_bytes(), kTaskBytes), [&](size_t task, size_t /*thread*/) {
      const size_t done = task * kTaskBytes;
      std::copy_n(start_of(blocks.from) + done, std::min(kTaskBytes, block_bytes() - done),
                  start_of(blocks.to) + done);
    });
    std::ranges::copy(marks_of(blocks.from), marks_of(blocks.to).data());
  }

  // It changes no byte. Before Linux 5.14 it fails, which costs only speed.
  void prefault(BlockId block) const {
    const size_t skew = block * block_bytes() % static_cast<size_t>(::getpagesize());
    ::madvise(start_of(block) - skew, skew + block_bytes(), MADV_POPULATE_WRITE);
  }

  size_t exported_bytes() const { return block_bytes() + marks_of(0).size(); }

  void export_block(BlockId block, std::span<std::byte> out) const {
    std::ranges::copy(marks_of(block), std::copy_n(start_of(block), block_bytes(), out.data()));
  }

  void import_block(BlockId block, std::span<const std::byte> bytes) const {
    std::ranges::copy(bytes.first(block_bytes()), start_of(block));
    std::ranges::copy(bytes.subspan(block_bytes()), marks_of(block).data());
  }

 private:
  std::span<std::byte> marks_of(BlockId block) const {
    const size_t size = heads_.size * sizeof(uint64_t);
    return {marks_.data() + block * size, size};
  }
  std::byte* start_of(BlockId block) const { return memory_.data() + block * block_bytes(); }

  Head shape_of(const graph::KvCache& layer) const {
    const size_t size = round_up(layer.head_size, dtype_ == DType::kInt8 ? kRunLength : 1);
    return {{nullptr, dtype_, kBlockTokens, size}, {nullptr, dtype_, size, kBlockTokens}};
  }

  size_t bytes_of(const Panels& half) const {
    return half.bytes() + (dtype_ == DType::kInt8 ? kBlockTokens * sizeof(float) : 0);
  }

  std::vector<graph::KvCache> layers_;
  size_t groups_;
  DType dtype_;
  graph::BlockLayout bytes_;
  graph::BlockLayout heads_;  // For the marks.
  StateLayout states_;
  PageBuffer memory_;
  PageBuffer marks_;
};

}  // namespace isoline::backends::cpu
