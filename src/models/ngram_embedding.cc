#include "models/ngram_embedding.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "models/blocks/config.h"

namespace isoline::models {
namespace {

constexpr uint64_t kGoldenGamma = 0x9E37'79B9'7F4A'7C15;
constexpr uint64_t kSeedStride = 10'007;

uint64_t splitmix64(uint64_t state) {
  state += kGoldenGamma;
  state = (state ^ (state >> 30U)) * 0xBF58'476D'1CE4'E5B9;
  state = (state ^ (state >> 27U)) * 0x94D0'49BB'1331'11EB;
  return state ^ (state >> 31U);
}

int64_t next_prime(int64_t after) {
  for (int64_t candidate = std::max<int64_t>(after + 1, 2);; ++candidate) {
    int64_t divisor = 2;
    while (divisor * divisor <= candidate && candidate % divisor != 0) ++divisor;
    if (divisor * divisor > candidate) return candidate;
  }
}

}  // namespace

NgramEmbedding::NgramEmbedding(const JsonFields& config, checkpoint::WeightStore& weights,
                               const std::string& name, size_t index) {
  const size_t tokens = dimension(config, "vocab_size");
  const auto ends = config.list<TokenId>("eos_token_id");
  if (ends.empty() || ends[0] < 0 || std::cmp_greater_equal(ends[0], tokens))
    config.reject("eos_token_id", "must be a token, since n-grams start after it");
  end_token_ = ends[0];

  const size_t length = at_most(config, "ngram_size", 3, 8);
  if (length < 2) config.reject("ngram_size", "must be at least 2");
  const uint64_t seed = config.get<size_t>("seed", 1234) + kSeedStride * index;
  const uint64_t bound = INT64_MAX / tokens / 2;  // So that no product with a token overflows.
  for (size_t i = 1; i <= length; ++i)
    multipliers_.push_back(
        static_cast<int64_t>(2 * (splitmix64(seed + kGoldenGamma * i) % bound) + 1));
  // GGUF has the multipliers, and not their seed.
  if (const char* key = "layer_multipliers"; config.has(key)) {
    multipliers_ = config.list<int64_t>(key);
    if (multipliers_.size() != length || std::ranges::min(multipliers_) < 0 ||
        std::cmp_greater(std::ranges::max(multipliers_), 2 * bound))
      config.reject(key, "must have a number for each token of an n-gram, which cannot overflow");
  }

  const size_t heads = (length - 1) * at_most(config, "heads_per_ngram", 8, 64);
  const char* key = "ngram_vocab_size_base";
  auto size = config.get<int64_t>(key, 20'000'000) - 1;
  if (size < 0 || size > INT32_MAX) config.reject(key, "must be between 1 and 2^31");
  int64_t rows = 0;
  for (size_t head = 0; head < (index + 1) * heads; ++head) {
    size = next_prime(size);
    if (head < index * heads) continue;
    head_starts_.push_back(std::exchange(rows, rows + size));
    head_sizes_.push_back(size);
  }
  key = "ngram_heads_vocab_sizes";
  if (config.has(key) && config.list<int64_t>(key) != head_sizes_)
    config.reject(key, "must be consecutive primes");
  weights.expect_integers(name + ".layer_multipliers", multipliers_);
  weights.expect_integers(name + ".ngram_heads_vocab_sizes", head_sizes_);
  weights.expect_integers(name + ".ngram_heads_offsets", head_starts_);
  take_shards(config, weights, name + ".ngram_embedding",
              round_up(static_cast<size_t>(rows),
                       dimension(config, "make_ngram_vocab_size_divisible_by", 128)));
}

void NgramEmbedding::take_shards(const JsonFields& config, checkpoint::WeightStore& weights,
                                 const std::string& name, size_t rows) {
  const size_t width = dimension(config, "ple_embed_dim", dimension(config, "hidden_size"));
  if (width % head_sizes_.size() != 0)
    config.reject("ple_embed_dim", "must be a multiple of the heads");
  const size_t parts = at_most(config, "split_ngram_parts", 512, 1U << 16U);
  const bool is_whole = weights.is_dummy() || weights.has_matrix(name);
  const size_t each = is_whole ? rows : ceil_div(rows, parts);
  for (size_t first = 0; first < rows; first += each) {
    shards_.push_back(
        weights.take_matrix({is_whole ? name : fmt::format("{}.shard_{}", name, shards_.size()),
                             checkpoint::Module::Role::kEmbedding, std::min(each, rows - first),
                             width / head_sizes_.size(), checkpoint::Module::Plain::kUsually}));
  }
}

void NgramEmbedding::look_up(std::span<const TokenId> tokens, std::span<float> out) const {
  const size_t heads_per_length = head_sizes_.size() / (longest() - 1);
  const size_t each = shards_.front().rows();
  int64_t hash = tokens.back() * multipliers_[0];
  bool has_ended = false;
  auto next = out.begin();
  for (size_t distance = 1, head = 0; distance < longest(); ++distance) {
    has_ended = has_ended || distance >= tokens.size() ||
                tokens[tokens.size() - 1 - distance] == end_token_;
    hash ^=
        (has_ended ? end_token_ : tokens[tokens.size() - 1 - distance]) * multipliers_[distance];
    for (; head < distance * heads_per_length; ++head) {
      const auto row = static_cast<size_t>(head_starts_[head] + hash % head_sizes_[head]);
      const Matrix found = shards_[row / each].read_rows(row % each, 1);
      next = std::ranges::copy(found.row(0), next).out;
    }
  }
}

}  // namespace isoline::models
