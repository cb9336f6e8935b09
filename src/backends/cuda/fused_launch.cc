#include "backends/cuda/fused_launch.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace isoline::backends::cuda {
namespace {

// Beyond these, routing and sorting do better with blocks of their own sizes.
constexpr size_t kMostRoutedRows = 256;

}  // namespace

bool FusedLaunch::try_add(const RowOp& op) {
  if (row_count_ > kMostRoutedRows && (args_.route || args_.sort)) return false;
  return std::visit([&](const auto& each) { return take(each); }, op);
}

bool FusedLaunch::is_written(const Rows& rows) const {
  return std::ranges::find(written_, rows.data) != written_.end();
}

bool FusedLaunch::is_routed(const Rows& rows) const {
  return args_.route && args_.route->routes.data == rows.data;
}

template <typename Args>
bool FusedLaunch::place(const Args& op, std::optional<Args>& in, Slot slot, const Rows& out,
                        size_t width) {
  if (slot <= last_) return false;
  in = op;
  in->rows = args_.rows;
  last_ = slot;
  width_ = std::max(width_, width);
  written_.push_back(out.data);
  return true;
}

// A thread sees only its own columns of the launch's results.
bool FusedLaunch::take(const ElementwiseArgs& op) {
  if ((op.columns != nullptr && is_written(op.a)) || is_routed(op.a) || is_routed(op.b))
    return false;
  return place(op, args_.elementwise[0], Slot::kFirst, op.out, op.width) ||
         place(op, args_.elementwise[1], Slot::kSecond, op.out, op.width) ||
         place(op, args_.elementwise[2], Slot::kThird, op.out, op.width);
}

bool FusedLaunch::take(const CombineArgs& op) {
  return !is_written(op.picks.routes) && !is_routed(op.picks.routes) &&
         place(op, args_.combine, Slot::kCombine, op.out, op.width);
}

bool FusedLaunch::take(const NormArgs& op) {
  return !is_routed(op.x) && place(op, args_.norm, Slot::kNorm, op.out, size_t{op.size} * op.spans);
}

bool FusedLaunch::take(const QuantizeArgs& op) {
  return !is_routed(op.x) && place(op, args_.quantize, Slot::kQuantize, op.out, op.padded_places);
}

bool FusedLaunch::take(const RouterArgs& op) {
  if (args_.route || args_.sort || is_written(op.logits)) return false;
  if (row_count_ > kMostRoutedRows && last_ != Slot::kNone) return false;
  args_.route = op;
  args_.route->rows = args_.rows;
  return true;
}

bool FusedLaunch::take(const SortArgs& op) {
  if (args_.sort || is_written(op.picks.routes)) return false;
  if (row_count_ > kMostRoutedRows && last_ != Slot::kNone) return false;
  args_.sort = op;
  args_.sort->rows = args_.rows;
  return true;
}

void FusedLaunch::launch(const Stream& stream) const {
  constexpr size_t kUsualWarps = 4;
  LaunchShape shape{row_count_};
  size_t warps = std::clamp<size_t>(ceil_div(width_, kWarpColumns), 1, kUsualWarps);
  if (const std::optional<NormArgs>& norm = args_.norm) {
    const uint32_t width = norm->size * norm->spans;
    warps = std::max<size_t>(warps, ceil_div(width, kWarpColumns));
    shape.shared_bytes = norm_shared_bytes(width) + size_t{4} * norm->spans;
  }
  if (args_.route) shape.shared_bytes = std::max(shape.shared_bytes, shared_bytes_of(*args_.route));
  if (args_.sort)
    shape.shared_bytes = std::max(shape.shared_bytes, size_t{4} * args_.sort->experts);
  shape.threads = 32 * warps;
  shape.grid_y = ceil_div(width_, warps * kWarpColumns) + (args_.route || args_.sort ? 1 : 0);
  const bool is_norm = args_.norm && !args_.elementwise[0] && !args_.combine &&
                       !args_.elementwise[1] && !args_.elementwise[2] && !args_.route &&
                       !args_.sort;
  stream.launch(!is_norm         ? "fused_rows"
                : args_.quantize ? "fused_norm_quantize"
                                 : "fused_norm",
                shape, args_);
}

}  // namespace isoline::backends::cuda
