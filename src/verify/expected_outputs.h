#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "backends/interface/fixed_batch.h"

namespace isoline::verify {

using Tokens = std::vector<TokenId>;

// What a trusted implementation generated from one prompt, for each row of a batch.
struct ExpectedOutputs {
  size_t steps = 0;
  std::vector<Tokens> continuations;  // By row, without the prompt.
  std::function<std::vector<float>(size_t step, size_t row)> logits;
};

// Reads a safetensors file with `logits` [steps, batch, vocab] and `sequences` [batch, prompt +
// steps]. A batch of one stands for every row. Fails unless it was made from this prompt.
ExpectedOutputs read_expected_outputs(const std::filesystem::path& path, const Tokens& prompt,
                                      size_t batch_size, size_t vocabulary_size);

using OnStep =
    std::function<void(size_t step, size_t row, std::span<const float> logits, TokenId chosen)>;

// Starts the batch over from `prompts`, and picks the likeliest token that is not in `masked`, for
// `steps` steps. Returns the new tokens. Logits that are not finite are an error.
std::vector<Tokens> generate_greedily(backends::FixedBatch& batch,
                                      const std::vector<Tokens>& prompts, size_t steps,
                                      const Tokens& masked, const OnStep& on_step);

// Expected outputs for a batch of one, to stand for `batch_size` rows.
ExpectedOutputs generate_expected_outputs(backends::FixedBatch& reference, const Tokens& prompt,
                                          size_t steps, const Tokens& masked, size_t batch_size);

}  // namespace isoline::verify
