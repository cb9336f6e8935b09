#include <algorithm>

#include "engine/speculation/draft_network.h"

namespace isoline::engine {
namespace {

// The model's own head for multi-token prediction. At position p it takes the model's hidden state
// there and the token at p + 1. It follows every step, and keeps its keys in blocks of the same
// numbers as the model's, so it shares prefixes as the model does.
class MtpHead final : public DraftNetwork {
 public:
  explicit MtpHead(loading::Executor& executor) : DraftNetwork(executor) {}

  void draft(const backends::Step& step, std::span<const DraftRequest> requests) override {
    const Matrix hidden = executor_.backend().hidden(step);
    step_.clear();
    step_.copies = step.copies;
    std::vector<Line> lines;
    for (const DraftRequest& request : requests) {
      const Sequence& sequence = request.sequence();
      const size_t first = request.scheduled.first_position;
      const size_t end = std::min(first + request.scheduled.length, sequence.tokens.size() - 1);
      if (end == first) continue;
      step_.add(std::span(sequence.tokens).subspan(first + 1, end - first), first,
                sequence.block_table, request.drafts > 0 ? 1 : 0);
      for (size_t i = 0; i < end - first; ++i) {
        step_.features.push_back(hidden.row(request.first_row + i).data());
      }
      const size_t room = sequence.block_table.size() * backends::kBlockTokens - end + 1;
      if (request.drafts > 0) {
        lines.push_back({request.work, std::min(request.drafts, room), end, sequence.block_table});
      }
    }
    draft_from_step(std::move(lines));
  }
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_head(loading::Executor& executor) {
  return std::make_unique<MtpHead>(executor);
}

}  // namespace isoline::engine
