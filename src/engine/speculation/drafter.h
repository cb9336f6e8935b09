#pragma once

#include <memory>
#include <span>

#include "engine/requests/request_state.h"
#include "loading/executor/executor.h"

namespace isoline::engine {

// One sequence of a step whose rows have been read.
struct DraftRequest {
  RequestState* work;
  ScheduledSeq scheduled;
  size_t first_row;  // In the step.
  size_t drafts;     // The most that are wanted.

  Sequence& sequence() const { return work->sequence(); }
};

// Guesses what sequences will say next. Every guess is checked, so none can change a reply.
class Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  // Whether drafts cost nothing until they are checked.
  virtual bool is_free() const { return false; }
  // What the next draft has to go on, as the length of a match that would be as good.
  virtual size_t evidence(const Sequence& /*sequence*/) { return 4; }
  // Fills each sequence's drafts, which are empty. It is told of every step.
  virtual void draft(const backends::Step& step, std::span<const DraftRequest> requests) = 0;
  virtual void forget(const Sequence& /*sequence*/) {}
};

// Repeats what followed the last time that the sequence's latest tokens appeared in it.
std::unique_ptr<Drafter> make_lookup(const loading::SpeculationOptions& options);
// A draft model and an MTP head both run on Executor::draft().
std::unique_ptr<Drafter> make_draft_model(loading::Executor& executor);
std::unique_ptr<Drafter> make_mtp_head(loading::Executor& executor);

}  // namespace isoline::engine
