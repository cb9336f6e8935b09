#pragma once

#include <array>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {

// Puts each step on the GPU as one buffer that starts with a StepHeader.
class StepBuffer {
 public:
  StepBuffer(const Program& program, const Stream& stream);

  // Returns the step's own sizes. Only a check has reason to forbid split decoding.
  Bucket upload(const Step& step, bool may_split = true);

 private:
  void add_tiles(const Chunk& chunk, QueryTile tile, size_t& partial_rows);

  const Stream& stream_;
  size_t group_;  // Query heads for each key head.
  size_t tile_rows_;
  GrowingBuffer device_;
  // Two steps may be in flight, and a copy reads its pinned memory only when its turn comes.
  std::array<GrowingBuffer, 2> staging_;
  std::array<Event, 2> copied_;
  size_t uploads_ = 0;

  std::vector<QueryTile> tiles_;
  std::vector<QueryTile> merges_;
};

}  // namespace isoline::backends::cuda
