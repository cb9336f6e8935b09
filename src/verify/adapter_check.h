#pragma once

#include <map>
#include <span>

#include "backends/interface/backend.h"
#include "base/thread_pool.h"
#include "verify/self_check_depth.h"

namespace isoline::verify {

// The self-check, for the ops that an adapter changes. It comes in two parts, so that a backend in
// service is taken up for only one short step.
class AdapterCheck {
 public:
  // Runs the first few of the tokens in the cache's blocks from `spare` on, and keeps what those
  // ops saw.
  AdapterCheck(backends::Backend& backend, const backends::Capacity& capacity,
               backends::BlockId spare, const graph::Adapter& adapter,
               const backends::LoadedAdapter& loaded, std::span<const TokenId> tokens);

  // Needs the backend no more. Throws an Error that names the op.
  void hold_to_reference(Depth depth, ThreadPool& pool) const;

 private:
  struct Record {
    graph::Group group;
    std::map<graph::ValueId, Matrix> values;
  };

  const graph::Adapter& adapter_;
  backends::Rounding rounding_;
  std::vector<backends::BlockId> spare_;
  backends::Step step_;
  const graph::Graph* graph_ = nullptr;
  std::string kernel_;
  std::vector<Record> records_;
};

}  // namespace isoline::verify
