#include <algorithm>
#include <unordered_map>

#include "engine/speculation/drafter.h"

namespace isoline::engine {
namespace {

constexpr size_t kMaxCandidates = 64;

// Chains the places in one sequence that follow the same few tokens, as LZ77 does.
class Index {
 public:
  struct Match {
    size_t next = 0;  // Where its continuation starts.
    size_t length = 0;
  };

  // Takes in the tokens that are new, and gives the longest earlier match of the last ones.
  Match extend(std::span<const TokenId> tokens, size_t shortest, size_t longest) {
    earlier_.resize(std::max(earlier_.size(), shortest));
    if (tokens.size() < shortest) return {};
    for (size_t end = earlier_.size(); end <= tokens.size(); ++end) {
      uint64_t key = 0;
      for (const TokenId token : tokens.subspan(end - shortest, shortest)) {
        key = (key + static_cast<uint64_t>(token) + 1) * 0x9E37'79B9'7F4A'7C15U;
      }
      earlier_.push_back(std::exchange(latest_[key], static_cast<uint32_t>(end)));
    }

    Match best;
    size_t next = earlier_[tokens.size()];
    for (size_t tried = 0; next != 0 && tried < kMaxCandidates; ++tried, next = earlier_[next]) {
      size_t length = 0;
      while (length < std::min(next, longest) &&
             tokens[next - 1 - length] == tokens[tokens.size() - 1 - length]) {
        ++length;
      }
      if (length >= shortest && length > best.length) best = {next, length};
    }
    return best;
  }

 private:
  std::unordered_map<uint64_t, uint32_t> latest_;
  std::vector<uint32_t> earlier_;  // By place; zero ends a chain.
};

class Lookup final : public Drafter {
 public:
  explicit Lookup(const loading::SpeculationOptions& options)
      : shortest_(options.shortest_match), longest_(options.longest_match) {}

  bool is_free() const override { return true; }
  size_t evidence(const Sequence& sequence) override { return match(sequence).length; }

  void draft(const backends::Step& /*step*/, std::span<const DraftRequest> requests) override {
    for (const DraftRequest& request : requests) {
      if (request.drafts == 0) continue;
      Sequence& sequence = request.sequence();
      const auto [next, length] = match(sequence);
      // A continuation that reaches the end has found a cycle.
      for (size_t i = 0; length > 0 && i < request.drafts; ++i) {
        sequence.drafts.push_back(sequence.tokens[next + i % (sequence.tokens.size() - next)]);
      }
    }
  }

  void forget(const Sequence& sequence) override { indices_.erase(&sequence); }

 private:
  Index::Match match(const Sequence& sequence) {
    return indices_[&sequence].extend(sequence.tokens, shortest_, longest_);
  }

  size_t shortest_;
  size_t longest_;
  std::unordered_map<const Sequence*, Index> indices_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup(const loading::SpeculationOptions& options) {
  return std::make_unique<Lookup>(options);
}

}  // namespace isoline::engine
