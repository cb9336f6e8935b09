#include "backends/cuda/device_sampler.h"

#include <gmock/gmock.h>

#include "backends/cuda/allocator.h"
#include "support/numbers.h"
#include "support/property.h"

namespace isoline::backends::cuda {
namespace {

using namespace isoline::test;

std::vector<float> pick_logits(size_t size) {
  std::vector<float> logits = Numbers(pick(0, 1'000'000)).ordinary(size, 4);
  if (one_in(3)) {
    for (float& logit : logits) logit = std::round(logit);  // Many ties, and zeros of both signs.
  }
  if (one_in(20)) logits[pick(0, size - 1)] = pick_from<float>({kNan, kInf, -kInf, 3e38F});
  return logits;
}

SampleSpec pick_spec(size_t row, size_t size) {
  using enum SampleSpec::Wanted;
  SampleSpec spec{.row = row,
                  .wanted = one_in(8) ? pick_from<SampleSpec::Wanted>({kRow, kNothing}) : kToken,
                  .given = one_in(8) ? static_cast<TokenId>(pick(0, size - 1)) : kNoToken,
                  .repetition_penalty = pick_from<float>({1, 1.8F, 0.5F}),
                  .presence_penalty = pick_from<float>({0, 1.5F}),
                  .frequency_penalty = pick_from<float>({0, 0.7F, -0.4F}),
                  .temperature = pick_from<double>({1, 1, 0.6, 2, 0.05, 0, 1e6}),
                  .top_k = pick_from<int64_t>({0, 0, -1, 1, 2, 20, 100, 5000}),
                  .top_p = pick_from<double>({1, 0.999999, 0.95, 0.5, 1e-15}),
                  .min_p = pick_from<double>({0, 0, 0, 0.05, 1}),
                  .uniform = one_in(9) ? pick_from<double>({0.0, 1 - 0x1p-53})
                                       : static_cast<double>(pick(0, 999)) / 1000,
                  .as_logits = one_in(5)};
  if (one_in(2)) spec.logprobs = pick_from<int64_t>({0, 1, 20, 21, -1});
  spec.processed = spec.given == kNoToken && one_in(6);
  for (size_t token = pick(0, 2 * size); token < size; token += pick(1, size / 2)) {
    spec.edits.push_back({static_cast<TokenId>(token), pick_from<float>({0, 9, -2}),
                          pick_from<int32_t>({LogitEdit::kUnseen, 0, 1, 3})});
  }
  for (size_t words = one_in(3) ? ceil_div(size, 64) : 0; words > 0; --words) {
    spec.allowed.push_back(pick_from<uint64_t>({0, 0, ~uint64_t{0}, 0x8421'F00F'5A5A'C3A5}));
  }
  return spec;
}

// Every field, with floats as their bits.
std::vector<uint64_t> flattened(const Sample& sample) {
  std::vector<uint64_t> fields{sample.is_finite ? 1U : 0U, static_cast<uint64_t>(sample.token)};
  for (const float x : sample.row) fields.push_back(std::bit_cast<uint32_t>(x));
  if (!sample.logprobs) return fields;
  std::vector<Logprob> all = sample.logprobs->top;
  all.push_back(sample.logprobs->chosen);
  for (const auto& [token, logprob, rank] : all) {
    fields.insert(fields.end(),
                  {static_cast<uint64_t>(token), std::bit_cast<uint32_t>(logprob), rank});
  }
  return fields;
}

void expect_the_hosts_samples(size_t size) {
  constexpr size_t kRows = 3;
  const Stream stream(Gpu::get());
  const uint32_t stride = stride_for(size, DType::kF32);
  const Buffer logits = stream.gpu().allocate(kRows * stride);
  const Buffer adjusted = stream.gpu().allocate(kRows * stride);
  const Buffer tokens = stream.gpu().allocate(kRows * sizeof(int32_t));
  DeviceSampler sampler(stream, {.logits{logits.get(), stride},
                                 .vocabulary_size = static_cast<uint32_t>(size),
                                 .adjusted{adjusted.get(), stride},
                                 .tokens = reinterpret_cast<int32_t*>(tokens.get())});
  std::vector<SampleSpec> specs;
  std::vector<Sample> expected;
  for (size_t row = kRows; row-- > 0;) {
    const std::vector<float> values = pick_logits(size);
    stream.upload(logits.get() + row * stride, std::as_bytes(std::span(values)));
    expected.push_back(Sampler().sample(values, specs.emplace_back(pick_spec(row, size))));
  }
  sampler.start(specs);
  const std::vector<Sample> actual = sampler.collect();
  for (size_t i = 0; i < kRows; ++i) RC_ASSERT(flattened(actual[i]) == flattened(expected[i]));
}

TEST(DeviceSampler, GivesTheHostsSamples) {
  check_property(300, [] { expect_the_hosts_samples(pick_from<size_t>({2, 7, 71, 513, 2100})); });
}

TEST(DeviceSampler, GivesTheHostsSamplesOfAWholeVocabulary) {
  check_property(5, [] { expect_the_hosts_samples(151'936); });
}

}  // namespace
}  // namespace isoline::backends::cuda
