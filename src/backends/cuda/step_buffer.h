#pragma once

#include <array>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {

// Puts each step on the GPU as one buffer that starts with a StepHeader.
class StepBuffer {
 public:
  explicit StepBuffer(const Program& program);

  // Returns the step's own sizes. Only a check has reason to forbid split decoding.
  Bucket upload(const Step& step, bool may_split = true);

 private:
  struct Tiles {
    void add(const Chunk& chunk, QueryTile tile);

    Tiling tiling;
    size_t partial_rows = 0;
    uint32_t splits = 0;
    std::vector<QueryTile> general;
    std::vector<QueryTile> decode;
  };

  void describe_chunks(const Step& step, bool may_split);
  bool only_decodes() const;
  void add_stops(const Chunk& chunk, size_t first_token);
  uint32_t add_table(std::span<const BlockId> blocks);
  void upload_features(const Step& step) const;

  const Program& program_;
  const Stream& stream_;
  GrowingBuffer device_;
  GrowingBuffer reduced_;
  // Two steps may be in flight, and a copy reads its pinned memory only when its turn comes.
  std::array<GrowingBuffer, 2> staging_;
  std::array<Event, 2> copied_;
  size_t uploads_ = 0;

  std::vector<Tiles> tiles_;
  std::vector<ChunkInfo> chunks_;
  std::vector<StateStop> stops_;
  std::vector<BlockId> tables_;
};

}  // namespace isoline::backends::cuda
