#include "checkpoint/stacked_experts.h"

#include <fmt/core.h>

#include <algorithm>

namespace isoline::checkpoint {
namespace {

// The projections that one stacked tensor holds, one above the other.
struct Stack {
  const char* name;
  std::vector<const char*> projections;
  size_t rows;  // Of each.
  size_t columns;
};

class Unstacker {
 public:
  Unstacker(Ledger& ledger, const ExpertShape& experts, bool transposed)
      : ledger_(ledger), experts_(experts), transposed_(transposed) {}

  void split(const Stack& stack, std::optional<size_t> block_rows) const {
    const std::string name = experts_.module + "." + stack.name;
    const size_t height = stack.projections.size() * stack.rows;
    if (ledger_.find(name + "_blocks") != nullptr) return split_mxfp4(stack, name, height);
    const StoredTensor weights = ledger_.take(name);
    weights.expect_shape({transposed_ ? Shape{experts_.count, stack.columns, height}
                                      : Shape{experts_.count, height, stack.columns}});
    share_out(weights, stack, "weight", true);

    if (ledger_.find(name + "_scale_inv") != nullptr) {
      const StoredTensor scales = ledger_.take(name + "_scale_inv");
      const bool divides = block_rows && stack.projections.size() > 1;
      if (divides && (experts_.is_interleaved ? *block_rows > 1 : stack.rows % *block_rows != 0)) {
        scales.reject(fmt::format("has a block of {} rows that spans the gate and up projections",
                                  *block_rows));
      }
      share_out(scales, stack, "weight_scale_inv", divides);
    }
    if (ledger_.find(name + "_activation_scale") != nullptr) {
      share_out(ledger_.take(name + "_activation_scale"), stack, "activation_scale", false);
    }
  }

 private:
  // gpt-oss keeps each group of 32 codes as an axis of 16 bytes.
  void split_mxfp4(const Stack& stack, const std::string& name, size_t height) const {
    StoredTensor blocks = ledger_.take(name + "_blocks");
    blocks.expect_shape({{experts_.count, height, stack.columns / 32, 16}});
    blocks.shape = {experts_.count, height, stack.columns / 32 * 16};
    share_out(blocks, stack, "weight_packed", true);
    share_out(ledger_.take(name + "_scales"), stack, "weight_scale", true);
  }

  // Unless it `divides`, each projection gets all of its expert's part.
  void share_out(const StoredTensor& stacked, const Stack& stack, const char* suffix,
                 bool divides) const {
    const size_t parts = divides ? stack.projections.size() : 1;
    const size_t axis = transposed_ ? 2 : 1;
    if (stacked.shape.empty() || stacked.shape[0] != experts_.count ||
        (parts > 1 && (stacked.shape.size() != 3 || stacked.shape[axis] % parts != 0))) {
      stacked.reject(fmt::format("has shape {}, which is no stack of {} experts",
                                 to_string(stacked.shape), experts_.count));
    }
    StoredTensor part = stacked;
    part.shape.erase(part.shape.begin());
    part.bytes /= experts_.count * parts;
    size_t step = part.bytes;  // From one projection's start to the next's.
    if (transposed_ && part.shape.size() == 2 && part.bytes > 0) {
      step /= part.shape[0];
      std::ranges::reverse(part.shape);
      part.column_stride = part.shape[0];
    }
    if (parts > 1) part.shape[0] /= parts;
    if (parts > 1 && experts_.is_interleaved) {
      step /= std::max<size_t>(part.shape[0], 1);
      part.row_step = parts;
    }
    for (size_t expert = 0; expert < experts_.count; ++expert) {
      for (size_t i = 0; i < stack.projections.size(); ++i) {
        part.offset = stacked.offset + expert * parts * part.bytes + i % parts * step;
        ledger_.relist(
            fmt::format("{}.{}.{}.{}", experts_.module, expert, stack.projections[i], suffix),
            part);
      }
    }
  }

  Ledger& ledger_;
  const ExpertShape& experts_;
  bool transposed_;
};

}  // namespace

void unstack_experts(Ledger& ledger, const ExpertShape& experts, std::optional<size_t> block_rows) {
  const StoredTensor* gate_up = ledger.find(experts.module + ".gate_up_proj");
  const StoredTensor* down = ledger.find(experts.module + ".down_proj");
  if (gate_up == nullptr && ledger.find(experts.module + ".gate_up_proj_blocks") == nullptr) return;
  // Only the shapes tell. One of the two can be square, but not both.
  const bool transposed =
      gate_up != nullptr && down != nullptr &&
      gate_up->shape == Shape{experts.count, experts.inputs, 2 * experts.width} &&
      down->shape == Shape{experts.count, experts.width, experts.inputs};
  const Unstacker unstacker(ledger, experts, transposed);
  unstacker.split({"gate_up_proj", {"gate_proj", "up_proj"}, experts.width, experts.inputs},
                  block_rows);
  unstacker.split({"down_proj", {"down_proj"}, experts.inputs, experts.width}, block_rows);
}

}  // namespace isoline::checkpoint
