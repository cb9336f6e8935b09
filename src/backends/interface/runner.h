#pragma once

#include <optional>
#include <vector>

#include "backends/interface/step.h"

namespace isoline::backends {

inline constexpr TokenId kNoToken = -1;
inline constexpr double kGreedyBelow = 1e-5;  // A temperature.

// By default under the model's own distribution, before temperature and penalties.
struct Logprob {
  TokenId token;
  float logprob;
  size_t rank;  // From 1.

  bool operator==(const Logprob&) const = default;
};

struct Logprobs {
  Logprob chosen;
  std::vector<Logprob> top;  // The likeliest first.

  bool operator==(const Logprobs&) const = default;
};

// A token whose logit gets a bias, and then the penalties if the sequence has it.
struct LogitEdit {
  static constexpr int32_t kUnseen = -1;

  TokenId token;
  float bias = 0;
  int32_t count = kUnseen;  // In the output; 0 if only the prompt has it.
};

// What to do with one row of logits. Every device gives the same sample for the same row.
struct SampleSpec {
  enum class Wanted : uint8_t { kToken, kRow, kNothing };

  size_t row = 0;  // Among the step's outputs.
  Wanted wanted = Wanted::kToken;
  TokenId given = kNoToken;  // Taken in place of a draw, as when a prompt is scored.

  std::vector<LogitEdit> edits;  // No token twice.
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<uint64_t> allowed;  // A bit for each token; empty for all.

  double temperature = 1;
  int64_t top_k = 0;  // 0 or -1 for all.
  double top_p = 1;
  double min_p = 0;
  double uniform = 0;  // The random number, in [0, 1).

  std::optional<int64_t> logprobs;  // How many to report beside the token's own; -1 for all.
  bool processed = false;           // Logprobs after the edits, temperature and cutoffs.
  bool as_logits = false;

  bool is_greedy() const { return temperature < kGreedyBelow || top_k == 1; }
};

struct Sample {
  bool is_finite = true;     // If the row is not, the rest is empty.
  TokenId token = kNoToken;  // Also if every token is ruled out.
  std::optional<Logprobs> logprobs;
  std::vector<float> row;

  bool operator==(const Sample&) const = default;
};

// Runs steps, and samples their logits where they are. Work is done in the order of the calls. Only
// `collect` need wait, so the caller can plan the next step and build grammar masks meanwhile:
//
//   submit(1), sample(1), submit(2), collect(1), sample(2), submit(3), collect(2), ...
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  // The step must own its arrays; see Step::own_arrays.
  virtual void submit(const Step& step) = 0;
  // Asks for samples of the latest step. Earlier ones must have been collected.
  virtual void sample(std::vector<SampleSpec> specs) = 0;
  // One for each spec. If this or any other call throws, all work that was submitted is void.
  virtual std::vector<Sample> collect() = 0;
};

}  // namespace isoline::backends
