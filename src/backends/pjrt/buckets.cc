#include "backends/pjrt/buckets.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace isoline::backends::pjrt {
namespace {

using Sizes = std::set<size_t>;

constexpr size_t kMostSequences = 64;
// A pass gathers the keys of all its sequences, so long ones go in smaller batches.
constexpr size_t kMostKeys = size_t{1} << 16U;

// As in NxD Inference: from 128 they double, up to the last that is well below the largest.
Sizes ladder(const std::vector<size_t>& given, bool enabled, size_t largest) {
  Sizes sizes{largest};
  if (!enabled) return sizes;
  for (const size_t size : given) sizes.insert(std::min(size, largest));
  const auto end = static_cast<unsigned>(std::lround(std::log2(largest)));
  for (unsigned power = 7; given.empty() && power < end; ++power) sizes.insert(size_t{1} << power);
  return sizes;
}

Sizes decode_batches(const BucketSettings& settings, size_t most) {
  Sizes sizes{settings.decode_batch.value_or(std::min(most, kMostSequences))};
  const bool are_several = settings.enabled && !settings.decode_batch;
  for (size_t size = 1; are_several && size < *sizes.rbegin(); size *= 4) sizes.insert(size);
  return sizes;
}

}  // namespace

Buckets Buckets::for_text(const BucketSettings& settings, const Capacity& capacity,
                          size_t max_sequences, size_t max_length) {
  for (const std::vector<size_t>* list : {&settings.prefill, &settings.contexts}) {
    if (!settings.enabled || list->empty() || std::ranges::max(*list) <= max_length) continue;
    fail("a bucket of {} is longer than the longest sequence, {}", std::ranges::max(*list),
         max_length);
  }
  Sizes contexts;
  for (const size_t length : ladder(settings.contexts, settings.enabled, max_length)) {
    contexts.insert(round_up(length, kBlockTokens));
  }
  const Sizes batches = decode_batches(settings, max_sequences);
  const size_t longest = settings.enabled && !settings.prefill.empty()
                             ? std::ranges::max(settings.prefill)
                             : std::min(capacity.tokens, max_length);

  std::set<Shape> shapes;
  for (const size_t context : contexts) {
    for (const size_t batch : batches) {
      const size_t sequences = std::min(batch, std::max<size_t>(kMostKeys / context, 1));
      shapes.insert({sequences, 1, context, sequences});
    }
    // One of a single token would be taken for decoding, which writes no snapshot.
    for (const size_t tokens : ladder(settings.prefill, settings.enabled, longest)) {
      if (tokens > context) continue;
      shapes.insert({1, std::max<size_t>(tokens, 2), context, *batches.begin()});
      shapes.insert({1, std::max<size_t>(tokens, 2), context, *batches.rbegin()});
    }
  }
  Buckets buckets;
  buckets.shapes_.assign(shapes.begin(), shapes.end());
  return buckets;
}

Buckets Buckets::for_encoder(const BucketSettings& settings, const Capacity& capacity) {
  const size_t per_token = capacity.tokens / capacity.outputs;
  std::set<Shape> shapes;
  for (const size_t size : ladder(settings.patches, settings.patches_enabled, capacity.tokens)) {
    const size_t tokens = ceil_div(size, per_token);
    shapes.insert({1, tokens * per_token, round_up(tokens * per_token, kBlockTokens), tokens});
  }
  Buckets buckets;
  buckets.shapes_.assign(shapes.begin(), shapes.end());
  return buckets;
}

const Shape* Buckets::fit(const Shape& least) const {
  const auto found = std::ranges::find_if(shapes_, [&](const Shape& shape) {
    return (shape.tokens == 1) == (least.tokens == 1) && shape.sequences >= least.sequences &&
           shape.tokens >= least.tokens && shape.context >= least.context &&
           shape.outputs >= least.outputs;
  });
  return found != shapes_.end() ? &*found : nullptr;
}

size_t Buckets::most_tokens() const { return std::ranges::max(shapes_, {}, &Shape::tokens).tokens; }

size_t Buckets::most_outputs() const {
  size_t most = 1;
  for (const Shape& shape : shapes_) most = std::max(most, shape.tokens > 1 ? shape.outputs : 1);
  return most;
}

std::string describe(const Shape& shape) {
  if (shape.tokens == 1) {
    return fmt::format("decode of {} sequences in a context of {}", shape.sequences, shape.context);
  }
  return fmt::format("prefill of {} tokens in a context of {}, with {} outputs", shape.tokens,
                     shape.context, shape.outputs);
}

}  // namespace isoline::backends::pjrt
