#include <algorithm>
#include <cstring>

#include "backends/cpu/fused_op.h"
#include "backends/cpu/task_sizes.h"
#include "base/error.h"

namespace isoline::backends::cpu {
namespace {

// A rank's message is its rows, one after another. What only enters matmuls travels rounded, in a
// form that does not depend on the sender's instruction set.
class AllGatherOp final : public FusedOp {
 public:
  AllGatherOp(const graph::Node& node, Resources& resources)
      : name_(node.name),
        op_(std::get<graph::AllGather>(node.op)),
        resources_(resources),
        link_(*resources.link),
        wire_(op_.feeds_matmuls && resources.precision.dtype == DType::kBf16 ? Encoding::kBf16
                                                                             : Encoding::kF32),
        out_(resources.activations[node.output]) {
    if (!node.inputs.empty()) x_ = resources.activations[node.inputs[0]];
  }

  void run(const Step& step) override {
    const size_t rows = out_.rows(step);
    count_rows(step);
    if (op_.from.contains(link_.rank())) pack(rows, link_.rank() - op_.from.first);
    const std::span<const collective::Bytes> messages = link_.exchange(op_.from, op_.to);
    if (!op_.to.contains(link_.rank())) return;

    for (size_t sender = 0; sender < messages.size(); ++sender) {
      if (messages[sender].size() == rows_sent_[sender] * row_bytes(sender)) continue;
      fail("{}: rank {} is out of step", name_, op_.from.first + sender);
    }
    for_each_row(resources_.pool, rows, out_.value.width,
                 [&](size_t row, size_t /*thread*/) { unpack(row, messages); });
  }

 private:
  // Where a row of an embedding travels.
  struct Slot {
    size_t sender;
    size_t index;
  };

  void count_rows(const Step& step) {
    rows_sent_.assign(op_.shares.size(), op_.by_token ? 0 : out_.rows(step));
    slots_.clear();
    if (!op_.by_token) return;
    for (const TokenId token : step.tokens) {
      const auto holds = [token](const Range& tokens) { return tokens.contains(token); };
      const size_t sender = std::ranges::find_if(op_.shares, holds) - op_.shares.begin();
      slots_.push_back({sender, rows_sent_.at(sender)++});
    }
  }

  void pack(size_t rows, size_t self) {
    const size_t stride = x_.value.width * size_of(wire_);
    std::byte* message = link_.outbox(rows_sent_[self] * stride).data();
    if (stride == 0) return;
    for_each_row(resources_.pool, rows, x_.value.width, [&](size_t row, size_t /*thread*/) {
      if (op_.by_token && slots_[row].sender != self) return;
      resources_.kernels.encode(
          x_.floats(row), x_.value.width, 1,
          {message + (op_.by_token ? slots_[row].index : row) * stride, wire_});
    });
  }

  void unpack(size_t row, std::span<const collective::Bytes> messages) const {
    const size_t width = out_.value.width;
    if (op_.by_token) {
      const auto [sender, index] = slots_[row];
      copy(messages[sender].data() + index * row_bytes(sender), width, out_.at(row));
    }
    for (size_t sender = 0; sender < messages.size() && !op_.by_token; ++sender) {
      const auto [first, count] = op_.shares[sender];
      const std::byte* from = messages[sender].data() + row * row_bytes(sender);
      for (size_t column = first; column < width && count > 0; column += op_.period) {
        copy(from, count, out_.at(row, column));
        from += count * size_of(wire_);
      }
    }
    // A matmul reads BF16 and FP8 in pairs, and so one element past an odd width.
    std::memset(out_.at(row, width).data, 0, size_of(out_.encoding));
  }

  void copy(const std::byte* from, size_t count, Destination to) const {
    if (size_of(to.encoding) == size_of(wire_)) {
      std::memcpy(to.data, from, count * size_of(wire_));
    } else {
      widen(DType::kBf16, from, {reinterpret_cast<float*>(to.data), count});
    }
  }

  size_t row_bytes(size_t sender) const {
    const size_t width = out_.value.width;
    return (op_.by_token ? width : width / op_.period * op_.shares[sender].count) * size_of(wire_);
  }

  std::string name_;
  graph::AllGather op_;
  Resources& resources_;
  collective::Link& link_;
  Encoding wire_;
  Activation x_;
  Activation out_;
  std::vector<size_t> rows_sent_;  // By sender.
  std::vector<Slot> slots_;        // By row.
};

}  // namespace

std::unique_ptr<FusedOp> make_all_gather_op(const graph::Node& node, Resources& resources) {
  if (resources.link == nullptr) fail("{}: there are no other ranks to gather from", node.name);
  return std::make_unique<AllGatherOp>(node, resources);
}

}  // namespace isoline::backends::cpu
