#include "backends/cuda/device_sampler.h"

#include <algorithm>

#include "backends/cuda/byte_writer.h"
#include "base/portable_math.h"

namespace isoline::backends::cuda {
namespace {

using Wanted = SampleSpec::Wanted;

size_t logprob_count(const SampleSpec& spec, size_t vocabulary_size) {
  return std::min(static_cast<size_t>(*spec.logprobs), vocabulary_size);  // -1 is the largest.
}

bool needs_row(const SampleSpec& spec, size_t vocabulary_size) {
  if (spec.wanted != Wanted::kToken) return spec.wanted == Wanted::kRow;
  return spec.logprobs &&
         (spec.processed || logprob_count(spec, vocabulary_size) > kMaxDeviceLogprobs);
}

// Appends the spec's arrays to the request.
SampleRow row_for(const SampleSpec& spec, size_t vocabulary_size, std::vector<std::byte>& request) {
  const bool wants_token = spec.wanted == Wanted::kToken;
  const bool is_scored = wants_token && spec.logprobs && !needs_row(spec, vocabulary_size);
  const bool cuts = spec.top_k > 0 && std::cmp_less(spec.top_k, vocabulary_size);
  return {.row = u32(spec.row),
          .draws = wants_token && spec.given == kNoToken ? 1U : 0U,
          .given = wants_token ? spec.given : kNoToken,
          .edits_at = append_array(request, spec.edits),
          .edits = u32(spec.edits.size()),
          .mask_at = spec.allowed.empty() ? kNoIndex : append_array(request, spec.allowed),
          .repetition_penalty = spec.repetition_penalty,
          .presence_penalty = spec.presence_penalty,
          .frequency_penalty = spec.frequency_penalty,
          .is_greedy = spec.is_greedy() ? 1U : 0U,
          .inverse_temperature = static_cast<float>(1 / std::max(spec.temperature, kGreedyBelow)),
          .top_k = cuts ? u32(spec.top_k) : 0,
          .min_p = static_cast<float>(spec.min_p),
          .logprobs = is_scored ? u32(logprob_count(spec, vocabulary_size)) : kNoIndex,
          .top_p = spec.top_p,
          .uniform = spec.uniform};
}

Logprobs logprobs_from(const SampleOut& out, size_t count, bool as_logits) {
  const double log_total = portable::log(out.total);
  const auto logprob = [&](float logit) {
    return as_logits ? logit : static_cast<float>(static_cast<double>(logit) - out.max - log_total);
  };
  Logprobs result{.chosen{out.token, logprob(out.logit), out.rank}};
  for (const auto& [token, logit] : std::span(out.top).first(count)) {
    result.top.push_back({token, logprob(logit), result.top.size() + 1});
  }
  return result;
}

}  // namespace

DeviceSampler::DeviceSampler(const Stream& stream, const SampleArgs& args)
    : stream_(stream),
      args_(args),
      staged_request_(stream, GrowingBuffer::Place::kPinned),
      request_(stream, GrowingBuffer::Place::kDevice),
      results_(stream, GrowingBuffer::Place::kDevice),
      received_(stream, GrowingBuffer::Place::kPinned),
      done_(stream.make_event()) {}

void DeviceSampler::start(std::vector<SampleSpec> specs) {
  stream_.wait(done_);  // At once, unless an error kept the last samples from being collected.
  specs_ = std::move(specs);
  const size_t size = args_.vocabulary_size;
  std::vector<std::byte> request(specs_.size() * sizeof(SampleRow));
  std::vector<SampleRow> rows;
  size_t copied_rows = 0;
  for (const SampleSpec& spec : specs_) {
    rows.push_back(row_for(spec, size, request));
    if (needs_row(spec, size)) ++copied_rows;
  }
  std::ranges::copy(std::as_bytes(std::span(rows)), request.begin());
  const size_t result_bytes = specs_.size() * sizeof(SampleOut);
  const size_t row_bytes = size * sizeof(float);
  std::byte* received = received_.reserve(result_bytes + copied_rows * row_bytes);
  args_.out = reinterpret_cast<SampleOut*>(results_.reserve(result_bytes));
  args_.rows = reinterpret_cast<const SampleRow*>(request_.reserve(request.size()));
  std::ranges::copy(request, staged_request_.reserve(request.size()));

  stream_.upload(request_.data(), {staged_request_.data(), request.size()});
  const size_t threads = std::clamp<size_t>(round_up(size / 16, 32), 64, 1024);
  const size_t words = std::max(ceil_div(size, kSamplePart), kCandidatesPerThread * threads);
  const size_t shared_bytes = kSampleFixedSharedBytes + 4 * words;
  stream_.launch("sample", {specs_.size(), 1, threads, shared_bytes}, args_);
  stream_.download({received, result_bytes}, results_.data());
  received += result_bytes;
  for (const SampleSpec& spec : specs_) {
    if (!needs_row(spec, size)) continue;
    stream_.download({received, row_bytes}, args_.logits.data + spec.row * args_.logits.stride);
    received += row_bytes;
  }
  stream_.record(done_);
}

std::vector<Sample> DeviceSampler::collect() {
  stream_.wait(done_);
  const size_t size = args_.vocabulary_size;
  const auto* results = reinterpret_cast<const SampleOut*>(received_.data());
  const auto* next_row = reinterpret_cast<const float*>(results + specs_.size());
  std::vector<Sample> samples;
  for (SampleSpec& spec : specs_) {
    const SampleOut& out = results[samples.size()];
    Sample& sample = samples.emplace_back(Sample{out.is_finite != 0, out.token});
    if (needs_row(spec, size)) {
      spec.given = out.token;
      sample = host_sampler_.sample({std::exchange(next_row, next_row + size), size}, spec);
    } else if (spec.logprobs && out.token != kNoToken) {
      sample.logprobs = logprobs_from(out, logprob_count(spec, size), spec.as_logits);
    }
  }
  return samples;
}

}  // namespace isoline::backends::cuda
