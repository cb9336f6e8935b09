#include "engine/speculation/draft_network.h"

namespace isoline::engine {

void DraftNetwork::draft_from(MatrixView logits, std::vector<Line> lines) {
  const bool feeds_itself = runtime_.source().draft->graph.hidden.has_value();
  while (!lines.empty()) {
    runtime_.pool().for_each(lines.size(), [&](size_t row, size_t thread) {
      const auto token = lines[row].work->guess(logits.row(row), samplers_[thread]);
      if (token) lines[row].work->sequence().drafts.push_back(*token);
      lines[row].drafts = token ? lines[row].drafts - 1 : 0;
    });

    const Matrix hidden = feeds_itself ? network_.hidden(step_) : Matrix();
    step_.clear();
    for (size_t row = 0; row < lines.size(); ++row) {
      Line& line = lines[row];
      if (line.drafts == 0) continue;
      const std::span<const TokenId> drafts = line.work->sequence().drafts;
      step_.add(drafts.last(1), line.position++, line.blocks, 1).state = line.state;
      if (feeds_itself) step_.features.push_back(hidden.row(row).data());
    }
    std::erase_if(lines, [](const Line& line) { return line.drafts == 0; });
    if (!lines.empty()) logits = network_.run(step_, {});
  }
}

}  // namespace isoline::engine
