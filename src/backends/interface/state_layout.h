#pragma once

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "graph/graph.h"

namespace isoline::backends {

// Where a sequence's recurrent state lies in the blocks that it has been given. Each head is cut
// into *pieces* of columns, and no piece crosses the end of a block.
class StateLayout {
 public:
  static constexpr size_t kPieceColumns = 256;
  static constexpr size_t kColumnUnit = 32;

  struct Piece {
    size_t block;   // Among those of the state.
    size_t offset;  // In bytes, as is the size.
    size_t bytes;
    size_t first_column;
    size_t columns;  // Padded for the kernels.
  };

  // Blocks are made larger than `least_block_bytes` only if a piece needs it.
  StateLayout(const std::vector<graph::RecurrentState>& states, size_t least_block_bytes)
      : block_bytes_(least_block_bytes) {
    for (const graph::RecurrentState& state : states) {
      block_bytes_ = std::max(block_bytes_, piece_of(state, 0).bytes);
    }
    size_t used = 0;
    for (const graph::RecurrentState& state : states) {
      for (std::vector<Piece>& head : pieces_.emplace_back(state.heads)) {
        for (size_t column = 0; column < state.columns; column += kPieceColumns) {
          Piece& piece = head.emplace_back(piece_of(state, column));
          if (blocks_ == 0 || used + piece.bytes > block_bytes_) {
            ++blocks_;
            used = 0;
          }
          piece.block = blocks_ - 1;
          piece.offset = used;
          used += piece.bytes;
        }
      }
    }
  }

  // In at most `most_blocks`, unless that is 0. Ranks share their block tables, so one with a large
  // part of the state and few keys needs larger blocks, and not more.
  static StateLayout within(const std::vector<graph::RecurrentState>& states,
                            size_t least_block_bytes, size_t most_blocks) {
    StateLayout layout(states, least_block_bytes);
    while (most_blocks > 0 && layout.blocks_ > most_blocks) {
      layout = {states, round_up(layout.block_bytes_ + layout.block_bytes_ / 32 + 1, 64)};
    }
    return layout;
  }

  size_t block_bytes() const { return block_bytes_; }
  size_t blocks() const { return blocks_; }
  const std::vector<Piece>& pieces(size_t state, size_t head) const { return pieces_[state][head]; }

 private:
  static Piece piece_of(const graph::RecurrentState& state, size_t first_column) {
    const size_t columns =
        round_up(std::min(kPieceColumns, state.columns - first_column), kColumnUnit);
    return {.bytes = state.rows * columns * sizeof(float),
            .first_column = first_column,
            .columns = columns};
  }

  size_t block_bytes_;
  size_t blocks_ = 0;
  std::vector<std::vector<std::vector<Piece>>> pieces_;  // By state and head.
};

}  // namespace isoline::backends
