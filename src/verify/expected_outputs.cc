#include "verify/expected_outputs.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "base/error.h"
#include "checkpoint/safetensors.h"

namespace isoline::verify {
namespace {

using checkpoint::StoredTensor;

checkpoint::StoredTensors open_expected(const std::filesystem::path& path) {
  const File file(path);
  std::string magic(std::min<size_t>(file.size(), 4), '\0');
  file.read(0, std::as_writable_bytes(std::span(magic)));
  if (magic == "PK\x03\x04") {
    fail("{} is a torch.save file; convert it with scripts/expected_outputs.py", path.string());
  }
  return checkpoint::read_safetensors(path);
}

template <typename Stored>
std::vector<int64_t> read_integers(const StoredTensor& tensor) {
  std::vector<Stored> stored(tensor.bytes / sizeof(Stored));
  tensor.file->read(tensor.offset, std::as_writable_bytes(std::span(stored)));
  return {stored.begin(), stored.end()};
}

std::vector<Tokens> read_sequences(const StoredTensor& tensor, size_t vocabulary_size) {
  const std::string& path = tensor.path;
  if (tensor.type != "I64" && tensor.type != "I32") {
    fail("{}: sequences is {}, not I64 or I32", path, tensor.type);
  }
  const auto ids =
      tensor.type == "I64" ? read_integers<int64_t>(tensor) : read_integers<int32_t>(tensor);
  std::vector<Tokens> rows(tensor.shape[0]);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || std::cmp_greater_equal(ids[i], vocabulary_size)) {
      fail("{}: sequences holds token id {}, which is out of the vocabulary", path, ids[i]);
    }
    rows[i / tensor.shape[1]].push_back(static_cast<TokenId>(ids[i]));
  }
  return rows;
}

std::vector<float> read_logits(const StoredTensor& tensor, size_t step, size_t row) {
  const DType dtype = *tensor.float_type();
  std::vector<float> logits(tensor.shape[2]);
  std::vector<std::byte> stored(logits.size() * size_of(dtype));
  tensor.file->read(tensor.offset + (step * tensor.shape[1] + row) * stored.size(), stored);
  widen(dtype, stored.data(), logits);
  // Minus infinity marks a token that was masked, and not all of them can have been.
  if (!std::ranges::all_of(logits, [](float logit) { return logit < INFINITY; }) ||
      std::ranges::max(logits) == -INFINITY) {
    fail("{}: the logits of step {} are not finite", tensor.path, step);
  }
  return logits;
}

}  // namespace

ExpectedOutputs read_expected_outputs(const std::filesystem::path& path, const Tokens& prompt,
                                      size_t batch_size, size_t vocabulary_size) {
  const checkpoint::StoredTensors tensors = open_expected(path);
  for (const char* name : {"logits", "sequences"}) {
    if (!tensors.contains(name)) fail("{} has no tensor called {}", path.string(), name);
  }
  const StoredTensor& logits = tensors.at("logits");
  const StoredTensor& sequences = tensors.at("sequences");
  const checkpoint::Shape& shape = logits.shape;
  if (!logits.float_type()) {
    fail("{}: logits is {}, not F32, F16 or BF16", path.string(), logits.type);
  }
  if (shape.size() != 3 || shape[0] == 0 || (shape[1] != 1 && shape[1] != batch_size) ||
      shape[2] != vocabulary_size) {
    fail("{}: logits has shape {}, where [steps, {}, {}] is needed", path.string(),
         checkpoint::to_string(shape), batch_size, vocabulary_size);
  }
  if (sequences.shape != checkpoint::Shape{shape[1], prompt.size() + shape[0]}) {
    fail("{}: sequences has shape {}, where a prompt of {} tokens and {} steps need [{}, {}]",
         path.string(), checkpoint::to_string(sequences.shape), prompt.size(), shape[0], shape[1],
         prompt.size() + shape[0]);
  }

  std::vector<Tokens> rows = read_sequences(sequences, vocabulary_size);
  for (Tokens& row : rows) {
    const auto [ours, theirs] = std::ranges::mismatch(prompt, row);
    if (ours != prompt.end()) {
      fail("{} was made from another prompt: its token {} is {}, and this prompt's is {}",
           path.string(), ours - prompt.begin(), *theirs, *ours);
    }
    row.erase(row.begin(), theirs);
  }
  rows.resize(batch_size, Tokens(rows.front()));
  return {shape[0], std::move(rows), [logits](size_t step, size_t row) {
            return read_logits(logits, step, row % logits.shape[1]);
          }};
}

std::vector<Tokens> generate_greedily(backends::FixedBatch& batch,
                                      const std::vector<Tokens>& prompts, size_t steps,
                                      const Tokens& masked, const OnStep& on_step) {
  std::vector<Tokens> outputs(prompts.size());
  const auto choose = [&](size_t row, size_t position, std::span<const float> logits) {
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
      fail("the model's logits at position {} are not finite", position);
    }
    std::vector<float> allowed(logits.begin(), logits.end());
    for (const TokenId token : masked) allowed[token] = -INFINITY;
    const auto chosen = static_cast<TokenId>(std::ranges::max_element(allowed) - allowed.begin());
    if (on_step) on_step(outputs[row].size(), row, logits, chosen);
    outputs[row].push_back(chosen);
  };

  batch.rewind(0);
  std::vector<Tokens> inputs = prompts;
  for (size_t step = 0; step < steps; ++step) {
    batch.append(inputs, backends::FixedBatch::Wanted::kLast, {.on_logits = choose});
    for (size_t row = 0; row < inputs.size(); ++row) inputs[row] = {outputs[row].back()};
  }
  return outputs;
}

ExpectedOutputs generate_expected_outputs(backends::FixedBatch& reference, const Tokens& prompt,
                                          size_t steps, const Tokens& masked, size_t batch_size) {
  const auto kept = std::make_shared<std::vector<std::vector<float>>>();
  const auto keep = [&](size_t /*step*/, size_t /*row*/, std::span<const float> logits,
                        TokenId /*chosen*/) { kept->emplace_back(logits.begin(), logits.end()); };
  const Tokens continuation = generate_greedily(reference, {prompt}, steps, masked, keep).front();
  return {steps, std::vector(batch_size, continuation),
          [kept](size_t step, size_t /*row*/) { return (*kept)[step]; }};
}

}  // namespace isoline::verify
