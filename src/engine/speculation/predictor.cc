#include <algorithm>

#include "engine/speculation/draft_network.h"

namespace isoline::engine {
namespace {

// The model's own head for multi-token prediction. At position p it takes the model's hidden state
// there and the token at p + 1. It follows every step, and keeps its keys in blocks of the same
// numbers as the model's, so it shares prefixes as the model does.
class Predictor final : public DraftNetwork {
 public:
  explicit Predictor(Runtime& runtime) : DraftNetwork(runtime) {}

  void draft(const backends::Step& step, std::span<const Ask> asks) override {
    const Matrix hidden = runtime_.backend().hidden(step);
    step_.clear();
    step_.copies = step.copies;
    std::vector<Line> lines;
    for (const Ask& ask : asks) {
      const Sequence& sequence = ask.sequence();
      const size_t first = ask.slice.first_position;
      const size_t end = std::min(first + ask.slice.length, sequence.tokens.size() - 1);
      if (end == first) continue;
      step_.add(std::span(sequence.tokens).subspan(first + 1, end - first), first, sequence.blocks,
                ask.drafts > 0 ? 1 : 0);
      for (size_t i = 0; i < end - first; ++i) {
        step_.features.push_back(hidden.row(ask.first_row + i).data());
      }
      const size_t room = sequence.blocks.size() * backends::kBlockTokens - end + 1;
      if (ask.drafts > 0) {
        lines.push_back({ask.work, std::min(ask.drafts, room), end, sequence.blocks});
      }
    }
    draft_from(network_.run(step_, {}), std::move(lines));
  }
};

}  // namespace

std::unique_ptr<Drafter> make_predictor(Runtime& runtime) {
  return std::make_unique<Predictor>(runtime);
}

}  // namespace isoline::engine
