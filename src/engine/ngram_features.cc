#include "engine/ngram_features.h"

#include <algorithm>
#include <utility>

namespace isoline::engine {

void add_ngram_features(const models::Model& model, std::span<const ScheduledSeq> plan,
                        backends::Step& step, ThreadPool& pool) {
  // Each chunk's tokens, after as many of the sequence's earlier ones as an n-gram can reach.
  const size_t reach = model.ngrams.front().longest() - 1;
  std::vector<std::vector<TokenId>> texts;
  std::vector<std::span<const TokenId>> histories;
  for (const ScheduledSeq& scheduled : plan) {
    const size_t earlier = std::min(reach, scheduled.first_position);
    const auto before =
        std::span(scheduled.sequence->tokens).subspan(scheduled.first_position - earlier, earlier);
    const auto own = std::span(step.tokens).subspan(histories.size(), scheduled.length);
    std::vector<TokenId>& text = texts.emplace_back(before.begin(), before.end());
    text.insert(text.end(), own.begin(), own.end());
    for (size_t i = 1; i <= scheduled.length; ++i) histories.emplace_back(text.data(), earlier + i);
  }

  const size_t hidden = model.graph.values[model.graph.nodes.front().output].width;
  const auto features =
      std::make_shared<Matrix>(histories.size(), graph::feature_width(model.graph));
  step.features.resize(histories.size());
  pool.for_each(histories.size(), [&](size_t row, size_t /*thread*/) {
    std::span<float> rest = features->row(row);
    const float* image = std::exchange(step.features[row], rest.data());
    if (image != nullptr) std::copy_n(image, hidden, rest.begin());
    rest[hidden] = image != nullptr ? 0 : 1;
    rest = rest.subspan(hidden + 1);
    for (const models::NgramEmbedding& table : model.ngrams) {
      table.look_up(histories[row], rest);
      rest = rest.subspan(table.width());
    }
  });
  step.owned.push_back(features);
}

}  // namespace isoline::engine
