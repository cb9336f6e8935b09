#include "engine/speculation/draft_network.h"

namespace isoline::engine {

void DraftNetwork::draft_from_step(std::vector<Line> lines) {
  const bool feeds_itself = executor_.source().draft->graph.hidden.has_value();
  backends::Runner& runner = executor_.draft_runner();
  Matrix hidden;
  do {
    std::vector<backends::SampleSpec> specs;
    for (const Line& line : lines) {
      const size_t row = specs.size();
      specs.emplace_back(line.work->plan_draft()).row = row;
    }
    step_.own_arrays();
    runner.submit(step_);
    runner.sample(std::move(specs));
    const std::vector<backends::Sample> samples = runner.collect();

    if (feeds_itself) hidden = executor_.draft()->hidden(step_);
    step_.clear();
    for (size_t row = 0; row < lines.size(); ++row) {
      Line& line = lines[row];
      std::vector<TokenId>& drafts = line.work->sequence().drafts;
      const bool has_token = samples[row].token != backends::kNoToken;
      if (has_token) drafts.push_back(samples[row].token);
      line.drafts = has_token ? line.drafts - 1 : 0;
      if (line.drafts == 0) continue;
      step_.add(std::span(drafts).last(1), line.position++, line.blocks, 1).state = line.state;
      if (feeds_itself) step_.features.push_back(hidden.row(row).data());
    }
    std::erase_if(lines, [](const Line& line) { return line.drafts == 0; });
  } while (!lines.empty());
}

}  // namespace isoline::engine
