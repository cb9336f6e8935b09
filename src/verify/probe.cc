#include "verify/probe.h"

#include "backends/interface/fixed_batch.h"
#include "base/digest.h"

namespace isoline::verify {
namespace {

using backends::FixedBatch;

constexpr size_t kPrefillTokens = 7;  // A whole tile and a row.
constexpr size_t kDecodeLayers = 4;   // Most kinds of layer. The rest would double the cost.
constexpr size_t kTokenStride = 7919;

}  // namespace

std::string probe(backends::Backend& backend, const backends::Capacity& capacity,
                  size_t vocabulary_size) {
  Hasher hasher;
  FixedBatch batch(backend, capacity, 1, kPrefillTokens + 1);
  const auto append = [&](size_t count, const FixedBatch::Hooks& hooks) {
    std::vector<TokenId> tokens(count);
    for (size_t i = 0; i < count; ++i) {
      tokens[i] = static_cast<TokenId>((batch.length() + i + 1) * kTokenStride % vocabulary_size);
    }
    batch.append({&tokens, 1}, FixedBatch::Wanted::kLast, hooks);
  };
  const auto add_logits = [&](size_t /*sequence*/, size_t /*position*/,
                              std::span<const float> row) { hasher.add(std::as_bytes(row)); };
  append(kPrefillTokens, {.on_logits = add_logits});

  struct Enough {};
  const auto add_outputs = [&](const backends::Trace& trace, const backends::Step& /*step*/) {
    if (trace.group.nodes[0]->layer >= kDecodeLayers) throw Enough{};
    for (const graph::ValueId id : trace.group.outputs) {
      hasher.add(std::as_bytes(trace.read(id).values()));
    }
  };
  try {
    append(1, {.on_trace = add_outputs});
  } catch (const Enough&) {
    hasher.add("cut short");
  }
  return short_hex(hasher.finish());
}

}  // namespace isoline::verify
