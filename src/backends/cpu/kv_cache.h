#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/panels.h"
#include "backends/interface/step.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::backends::cpu {

// The paged cache. For each layer and head a block holds two small matrices in the layout of
// weights, so attention runs on the same product kernel: keys with tokens as channels, and values
// with tokens as depth. A block is contiguous, so only the blocks in use take memory.
class KvCache {
 public:
  static_assert(kBlockTokens == kPanelWidth);

  struct Head {
    Panels keys;
    Panels values;
    uint64_t* broken;  // A bit for each token whose E4M3 key or value holds a NaN.

    void mark(size_t slot, bool is_broken) const {
      *broken = (*broken & ~(uint64_t{1} << slot)) | (uint64_t{is_broken} << slot);
    }
  };

  KvCache(std::vector<graph::KvCache> layers, DType dtype, size_t blocks)
      : layers_(std::move(layers)), dtype_(dtype) {
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      offsets_.push_back(block_bytes_);
      const Head head = shape_of(layer);
      first_heads_.push_back(heads_);
      heads_ += layers_[layer].heads;
      block_bytes_ += layers_[layer].heads * (head.keys.bytes() + head.values.bytes());
    }
    memory_ = PageBuffer(blocks * block_bytes_);
    marks_ = PageBuffer(blocks * heads_ * sizeof(uint64_t));
  }

  size_t block_bytes() const { return block_bytes_; }

  Head at(BlockId block, size_t layer, size_t head) const {
    Head result = shape_of(layer);
    const size_t key_bytes = result.keys.bytes();
    result.keys.data = memory_.data() + block * block_bytes_ + offsets_[layer] +
                       head * (key_bytes + result.values.bytes());
    result.values.data = result.keys.data + key_bytes;
    result.broken = marks_.as<uint64_t>() + block * heads_ + first_heads_[layer] + head;
    return result;
  }

  void copy(const BlockCopy& blocks, ThreadPool& pool) const {
    if (blocks.from == blocks.to) return;
    pool.for_each(layers_.size(), [&](size_t layer, size_t /*thread*/) {
      const Head from = at(blocks.from, layer, 0);
      const Head to = at(blocks.to, layer, 0);
      const size_t heads = layers_[layer].heads;
      std::copy_n(from.keys.data, heads * (from.keys.bytes() + from.values.bytes()), to.keys.data);
      std::copy_n(from.broken, heads, to.broken);
    });
  }

 private:
  Head shape_of(size_t layer) const {
    const size_t size = layers_[layer].head_size;
    return {{nullptr, dtype_, kBlockTokens, size}, {nullptr, dtype_, size, kBlockTokens}};
  }

  std::vector<graph::KvCache> layers_;
  DType dtype_;
  std::vector<size_t> offsets_;  // Of each layer within a block.
  std::vector<size_t> first_heads_;
  size_t heads_ = 0;
  size_t block_bytes_ = 0;
  PageBuffer memory_;
  PageBuffer marks_;
};

}  // namespace isoline::backends::cpu
