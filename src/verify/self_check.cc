#include "verify/self_check.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "backends/interface/fixed_batch.h"
#include "base/error.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "verify/op_check.h"

namespace isoline::verify {
namespace {

using backends::FixedBatch;
using backends::Step;
using backends::Trace;

constexpr size_t kMaxTokens = 24;
constexpr size_t kDecodeSteps = 2;  // One for each half of a BF16 pair in the cache.
constexpr size_t kReplayedTokens = 4;
constexpr size_t kBucketTokens = 3;
constexpr double kSecondsBetweenReports = 5;

double surprise(std::span<const float> logits, TokenId token) {
  const float largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  return std::log(total) + largest - logits[token];
}

class SelfCheck {
 public:
  SelfCheck(backends::Backend& backend, const backends::Capacity& capacity, Depth depth,
            ThreadPool& pool)
      : backend_(backend),
        capacity_(capacity),
        depth_(depth),
        pool_(pool),
        ops_(backend.rounding(), depth, pool) {}

  SelfCheckReport run(std::span<const TokenId> prompt) {
    const size_t count = prompt.size();
    const size_t first_decoded =
        capacity_.whole_sequences ? count : count - std::min(count, kDecodeSteps);
    FixedBatch batch(backend_, capacity_, 1, count);
    const auto append = [&](size_t end, const FixedBatch::Hooks& hooks) {
      const std::vector tokens(&prompt[batch.length()], prompt.data() + end);
      batch.append({&tokens, 1}, FixedBatch::Wanted::kAll, hooks);
    };

    double total_surprise = 0;
    const FixedBatch::Hooks check{
        .on_logits =
            [&](size_t /*sequence*/, size_t position, std::span<const float> logits) {
              // A graph without a head predicts nothing.
              if (position + 1 == count || logits.size() != vocabulary_size_) return;
              total_surprise += surprise(logits, prompt[position + 1]);
            },
        .on_trace =
            [&](const Trace& trace, const Step& step) {
              vocabulary_size_ = trace.graph.vocabulary_size();
              hold_to_reference(trace, step);
              if (step.chunks[0].first_position >= first_decoded) remember(trace, step);
            }};
    if (first_decoded > 0) append(first_decoded, check);
    while (batch.length() < count) append(batch.length() + 1, check);

    if (backend_.rounding().keeps_bits && !capacity_.whole_sequences) {
      batch.rewind(batch.can_rewind() ? count - std::min(count, kReplayedTokens) : 0);
      append(count, {.on_trace = [&](const Trace& trace, const Step& step) {
               hold_to_decode(trace, step);
             }});
    }
    backend_.check_kernel_variants();
    const size_t in_buckets = check_buckets(prompt);
    if (depth_ == Depth::kFull) check_every_embedding();
    return {ops_.values_compared() + in_buckets,
            std::exp(total_surprise / static_cast<double>(std::max<size_t>(count - 1, 1)))};
  }

 private:
  void hold_to_reference(const Trace& trace, const Step& step) {
    if (const auto fault = ops_.check(trace, step)) fail("self-check failed at {}", *fault);
  }

  // In two steps, so that the second reads what the first has kept.
  size_t check_buckets(std::span<const TokenId> prompt) {
    const std::vector<std::string> names = backend_.buckets();
    const std::span<const TokenId> start = prompt.first(std::min(prompt.size(), kBucketTokens));
    size_t compared = 0;
    Stopwatch silence;
    for (size_t i = 0; i < names.size(); ++i) {
      if (silence.seconds() > kSecondsBetweenReports) {
        log::info("checking bucket {} of {}: {}", i + 1, names.size(), names[i]);
        silence = {};
      }
      OpCheck ops(backend_.rounding(), depth_, pool_);
      const auto check = [&](const Trace& trace, const Step& step) {
        if (const auto fault = ops.check(trace, step)) {
          fail("self-check failed in the program for {}, at {}", names[i], *fault);
        }
      };
      FixedBatch batch(backend_, capacity_, 1, start.size());
      for (const auto part : {start.first(start.size() - 1), start.last(1)}) {
        const std::vector tokens(part.begin(), part.end());
        batch.append({&tokens, 1}, FixedBatch::Wanted::kAll, {.on_trace = check, .bucket = i});
      }
      compared += ops.values_compared();
    }
    return compared;
  }

  static size_t hash_of(std::span<const float> row) {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(row.data()), row.size_bytes()});
  }

  void remember(const Trace& trace, const Step& step) {
    for (const graph::ValueId output : trace.group.outputs) {
      decoded_[{output, step.chunks[0].first_position}] = hash_of(trace.read(output).row(0));
    }
  }

  void hold_to_decode(const Trace& trace, const Step& step) const {
    for (const graph::ValueId output : trace.group.outputs) {
      const Matrix rows = trace.read(output);
      backends::for_each_token(
          step, [&](size_t row, const backends::Chunk& /*chunk*/, size_t position) {
            const auto decoded = decoded_.find({output, position});
            if (decoded == decoded_.end() || decoded->second == hash_of(rows.row(row))) return;
            fail("self-check failed at {}, at position {}: decode and prefill give different bits",
                 ops_.describe(trace, output), position);
          });
    }
  }

  // A prompt reads only a few rows of the table. These steps are cut short once they have read the
  // rest.
  void check_every_embedding() {
    struct Enough {};
    const FixedBatch::Hooks check{.on_trace = [&](const Trace& trace, const Step& step) {
      hold_to_reference(trace, step);
      throw Enough{};
    }};
    const size_t at_once = std::min({backends::kBlockTokens, capacity_.tokens, capacity_.outputs});
    for (size_t first = 0; first < vocabulary_size_; first += at_once) {
      std::vector<TokenId> tokens(std::min(at_once, vocabulary_size_ - first));
      std::iota(tokens.begin(), tokens.end(), static_cast<TokenId>(first));
      try {
        FixedBatch(backend_, capacity_, 1, tokens.size())
            .append({&tokens, 1}, FixedBatch::Wanted::kAll, check);
      } catch (const Enough&) {
        continue;
      }
    }
  }

  backends::Backend& backend_;
  backends::Capacity capacity_;
  Depth depth_;
  ThreadPool& pool_;
  OpCheck ops_;
  size_t vocabulary_size_ = 0;
  std::map<std::pair<graph::ValueId, size_t>, size_t> decoded_;  // Hashes, by value and position.
};

}  // namespace

SelfCheckReport self_check(backends::Backend& backend, const backends::Capacity& capacity,
                           std::span<const TokenId> prompt, Depth depth, ThreadPool& pool) {
  if (prompt.empty()) fail("self-check failed: the tokenizer makes no tokens of a plain sentence");
  return SelfCheck(backend, capacity, depth, pool)
      .run(prompt.first(std::min(prompt.size(), kMaxTokens)));
}

bool is_near_chance(double perplexity, size_t vocabulary_size) {
  return perplexity > static_cast<double>(vocabulary_size) / 20;
}

}  // namespace isoline::verify
