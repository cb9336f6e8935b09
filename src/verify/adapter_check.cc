#include "verify/adapter_check.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "verify/op_check.h"

namespace isoline::verify {

AdapterCheck::AdapterCheck(backends::Backend& backend, const backends::Capacity& capacity,
                           backends::BlockId spare, const graph::Adapter& adapter,
                           const backends::LoadedAdapter& loaded, std::span<const TokenId> tokens)
    : adapter_(adapter), rounding_(backend.rounding()), spare_(capacity.blocks_for(1)) {
  constexpr size_t kTokens = 3;
  tokens = tokens.first(std::min({tokens.size(), kTokens, capacity.tokens, capacity.outputs}));
  std::iota(spare_.begin(), spare_.end(), spare);
  step_.add(tokens, 0, spare_, tokens.size(), &loaded).state =
      std::span(spare_).last(capacity.state_blocks);
  backend.run(step_, [&](const backends::Trace& trace) {
    const auto is_changed = [&](const graph::Node* node) { return adapter.affects(*node); };
    if (std::ranges::none_of(trace.group.nodes, is_changed)) return;
    graph_ = &trace.graph;
    kernel_ = trace.kernel;
    Record& record = records_.emplace_back(Record{trace.group});
    for (const auto* ids : {&trace.group.inputs, &trace.group.outputs}) {
      for (const graph::ValueId id : *ids) record.values[id] = trace.read(id);
    }
  });
}

void AdapterCheck::hold_to_reference(Depth depth, ThreadPool& pool) const {
  OpCheck ops(rounding_, depth, pool, &adapter_);
  for (const Record& record : records_) {
    const auto read = [&](graph::ValueId id) { return record.values.at(id); };
    if (const auto fault = ops.check({*graph_, record.group, kernel_, read}, step_)) {
      fail("self-check failed at {}", *fault);
    }
  }
}

}  // namespace isoline::verify
