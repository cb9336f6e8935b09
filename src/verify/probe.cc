#include "verify/probe.h"

#include "backends/interface/fixed_batch.h"
#include "base/digest.h"

namespace isoline::verify {

std::string probe(backends::Backend& backend, const backends::Capacity& capacity,
                  size_t vocabulary_size) {
  using backends::FixedBatch;
  constexpr std::array<size_t, 2> kSteps{7, 1};  // The first is a whole tile and a row.
  constexpr size_t kTokenStride = 7919;
  Hasher hasher;
  FixedBatch::Hooks hooks;
  hooks.on_logits = [&](size_t /*sequence*/, size_t /*position*/, std::span<const float> logits) {
    hasher.add(std::as_bytes(logits));
  };
  FixedBatch batch(backend, capacity, 1, kSteps[0] + kSteps[1]);
  for (const size_t count : kSteps) {
    std::vector<TokenId> tokens(count);
    for (size_t i = 0; i < count; ++i) {
      tokens[i] = static_cast<TokenId>((batch.length() + i + 1) * kTokenStride % vocabulary_size);
    }
    batch.append({&tokens, 1}, FixedBatch::Wanted::kLast, hooks);
  }
  return short_hex(hasher.finish());
}

}  // namespace isoline::verify
