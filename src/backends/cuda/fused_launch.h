#pragma once

#include <variant>
#include <vector>

#include "backends/cuda/kernels/fused_rows_args.h"
#include "backends/cuda/stream.h"

namespace isoline::backends::cuda {

using RowOp =
    std::variant<ElementwiseArgs, CombineArgs, NormArgs, QuantizeArgs, RouterArgs, SortArgs>;

// Gathers row ops into one launch of kernels/fused_rows.h.
class FusedLaunch {
 public:
  FusedLaunch(const StepRows* rows, size_t row_count, uint32_t* finished_blocks = nullptr)
      : args_{.rows = rows, .finished_blocks = finished_blocks}, row_count_(row_count) {}

  // False if the op cannot follow those that are there. The first always can.
  bool try_add(const RowOp& op);
  void launch(const Stream& stream) const;

 private:
  enum class Slot : uint8_t { kNone, kFirst, kCombine, kSecond, kNorm, kThird, kQuantize };

  bool take(const ElementwiseArgs& op);
  bool take(const CombineArgs& op);
  bool take(const NormArgs& op);
  bool take(const QuantizeArgs& op);
  bool take(const RouterArgs& op);
  bool take(const SortArgs& op);

  template <typename Args>
  bool place(const Args& op, std::optional<Args>& in, Slot slot, const Rows& out, size_t width);
  bool is_written(const Rows& rows) const;
  bool is_routed(const Rows& rows) const;

  FusedRowsArgs args_;
  size_t row_count_;
  Slot last_ = Slot::kNone;
  size_t width_ = 0;  // The largest.
  std::vector<const std::byte*> written_;
};

}  // namespace isoline::backends::cuda
