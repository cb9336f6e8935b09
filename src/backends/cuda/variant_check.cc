#include "backends/cuda/variant_check.h"

#include <algorithm>
#include <numeric>

#include "backends/interface/fixed_batch.h"
#include "base/random.h"

namespace isoline::backends::cuda {
namespace {

// Enough to reach into every warp of the largest tile, and with wgmma into a second tile.
struct Extent {
  size_t rows;
  size_t channels;
};
constexpr Extent kForMma{72, 128};
constexpr Extent kForWgmma{136, 256};

void write_value(const Program& program, graph::ValueId value, size_t rows,
                 const std::function<float(size_t row, size_t column)>& element) {
  const Rows& to = program.rows_of(value);
  const size_t stride = to.stride / size_of(to.type);
  std::vector<float> floats(rows * stride);
  for (size_t i = 0; i < floats.size(); ++i) floats[i] = element(i / stride, i % stride);
  std::vector<std::byte> bytes(rows * to.stride);
  narrow(floats, to.type, bytes.data());
  program.site().stream->upload(to.data, bytes);
}

void randomize(const Program& program, graph::ValueId value, size_t rows, size_t seed = 0) {
  write_value(program, value, rows,
              [random = RandomStream(value + seed)](size_t row, size_t column) {
                return static_cast<float>(random.uniform(row << 32U | column) - 0.5);
              });
}

// The bits of the first channels of the group's results. `marker` shows what is left unwritten.
std::vector<uint32_t> results_of(const Program& program, const graph::Group& group,
                                 const Bucket& bucket, float marker) {
  const size_t rows = bucket.tokens;
  for (const graph::ValueId output : group.outputs) {
    write_value(program, output, rows, [&](size_t /*row*/, size_t /*column*/) { return marker; });
  }
  for (const Launcher& launch : program.launchers(&group - program.groups().data()).launchers) {
    launch(*program.site().stream, bucket);
  }
  std::vector<uint32_t> bits;
  for (const graph::ValueId output : group.outputs) {
    const Matrix all = read_value(program, output, rows);
    for (size_t row = 0; row < rows; ++row) {
      for (const float x : all.row(row).first(std::min(all.columns(), bucket.most_channels))) {
        bits.push_back(std::bit_cast<uint32_t>(x));
      }
    }
  }
  return bits;
}

// One group for each family of matmuls.
std::vector<const graph::Group*> sample_of_matmuls(const Program& program) {
  std::vector<const graph::Group*> sample;
  std::set<GemmFamily> seen;
  std::set<graph::ValueId> sorted;
  for (size_t i = 0; i < program.groups().size(); ++i) {
    const graph::Node& first = *program.groups()[i].nodes[0];
    // Of the groups that share routes, only the first sorts them.
    if (!experts_of(first.op).empty() &&
        (!sorted.insert(first.inputs[1]).second || first.as<graph::Combine>() != nullptr)) {
      continue;
    }
    const std::set<GemmFamily>& families = program.launchers(i).matmul_families;
    if (std::ranges::includes(seen, families)) continue;
    seen.insert(families.begin(), families.end());
    sample.push_back(&program.groups()[i]);
  }
  return sample;
}

Bucket prepare_matmul(const graph::Group& group, const Program& program, StepBuffer& steps,
                      Extent extent) {
  const size_t rows = std::min(extent.rows, program.most_rows(group.outputs[0]));
  Bucket bucket = steps.upload(
      {.tokens = std::vector<TokenId>(rows), .outputs = checkpoint::consecutive_rows(0, rows)});
  bucket.most_channels = extent.channels;
  for (const graph::ValueId input : group.inputs) randomize(program, input, rows);
  if (const graph::Node& first = *group.nodes[0]; first.as<graph::Dispatch>() != nullptr) {
    // Every row goes to the first experts.
    write_value(program, first.inputs[1], rows,
                [](size_t /*row*/, size_t slot) { return static_cast<float>(slot); });
  }
  return bucket;
}

// The model's first attention, for one sequence of random inputs.
class AttentionCheck {
 public:
  AttentionCheck(const Program& program, StepBuffer& steps, size_t length)
      : program_(program), steps_(steps) {
    // Only one layer runs, so the cache groups can have the same blocks.
    const size_t count = ceil_div(length, kBlockTokens);
    for (BlockId block = 0; block < count; ++block) {
      blocks_.insert(blocks_.end(), program.graph().cache_groups.size(), block);
    }
    const auto found = std::ranges::find(program.groups(), graph::Group::Pattern::kAttention,
                                         &graph::Group::pattern);
    if (found != program.groups().end() && program.options().capacity.blocks >= count) {
      group_ = &*found;
    }
  }

  const graph::Node* node() const { return group_ != nullptr ? group_->nodes.back() : nullptr; }

  // Where `is_plain`, nothing is split, and the heads have a launch of their own.
  std::vector<uint32_t> attend(Range positions, bool uses_wgmma, bool is_plain) const {
    Step step;
    step.add(std::vector<TokenId>(positions.count), positions.first, blocks_, 0);
    Bucket bucket = steps_.upload(step, !is_plain);
    bucket.uses_wgmma = uses_wgmma;
    bucket.only_decodes &= !is_plain;
    for (const graph::ValueId input : group_->inputs) {
      randomize(program_, input, positions.count, positions.first);
    }
    return results_of(program_, *group_, bucket, uses_wgmma == is_plain ? 1 : 0);
  }

 private:
  const Program& program_;
  StepBuffer& steps_;
  std::vector<BlockId> blocks_;
  const graph::Group* group_ = nullptr;
};

}  // namespace

const graph::Node* find_wgmma_mismatch(const Program& program, StepBuffer& steps) {
  for (const graph::Group* group : sample_of_matmuls(program)) {
    const auto& families = program.launchers(group - program.groups().data()).matmul_families;
    std::set<uint32_t> variants;
    for (const GemmFamily family : families) {
      for (uint32_t i = tile_count(family, false); i < tile_count(family, true); ++i) {
        variants.insert(i);
      }
    }
    if (variants.empty()) continue;
    Bucket bucket = prepare_matmul(*group, program, steps, kForWgmma);
    const std::vector<uint32_t> expected = results_of(program, *group, bucket, 0);
    bucket.uses_wgmma = true;
    for (const uint32_t variant : variants) {
      bucket.variant = variant;
      if (results_of(program, *group, bucket, 1) != expected) return group->nodes[0];
    }
  }
  const Range positions{0, std::min(kForMma.rows, program.options().capacity.tokens)};
  const AttentionCheck check(program, steps, positions.count);
  const bool differs = check.node() != nullptr &&
                       check.attend(positions, /*uses_wgmma=*/true, /*is_plain=*/true) !=
                           check.attend(positions, /*uses_wgmma=*/false, /*is_plain=*/true);
  return differs ? check.node() : nullptr;
}

void check_tiles(const Program& program, StepBuffer& steps) {
  for (const graph::Group* group : sample_of_matmuls(program)) {
    Bucket bucket = prepare_matmul(*group, program, steps, kForMma);
    bucket.variant = 0;
    const std::vector<uint32_t> expected = results_of(program, *group, bucket, 0);
    uint32_t count = 0;
    for (const GemmFamily family :
         program.launchers(group - program.groups().data()).matmul_families) {
      count = std::max(count, tile_count(family, /*with_wgmma=*/false));
    }
    while (++*bucket.variant < count) {
      if (results_of(program, *group, bucket, 1) == expected) continue;
      fail("self-check failed at {}: its matmul gives other bits with tile {} than with tile 0",
           group->principal(group->outputs[0]).name, *bucket.variant);
    }
  }
}

void check_split_decoding(const Program& program, StepBuffer& steps, bool uses_wgmma) {
  constexpr Range kLast{kSegmentKeys + 9, 1};
  const AttentionCheck check(program, steps, kLast.end());
  if (check.node() == nullptr) return;
  const size_t most = program.options().capacity.tokens;
  for (size_t done = 0; done < kLast.first; done += most) {
    check.attend({done, std::min(most, kLast.first - done)}, uses_wgmma, /*is_plain=*/true);
  }
  // The plain run comes second, so that it cannot supply the last key for the other.
  const std::vector<uint32_t> split = check.attend(kLast, uses_wgmma, /*is_plain=*/false);
  if (split == check.attend(kLast, uses_wgmma, /*is_plain=*/true)) return;
  fail("self-check failed at {}: split decoding gives other bits", check.node()->name);
}

void check_sampler(const Program& program, DeviceSampler& sampler) {
  randomize(program, program.graph().logits, 1);
  const Matrix logits = read_value(program, program.graph().logits, 1);
  const std::vector<uint64_t> mask(ceil_div(logits.columns(), 64), 0x5A5A'F00F'8421'C3A5);
  for (const SampleSpec& spec :
       {SampleSpec{.temperature = 0, .logprobs = 2},
        SampleSpec{.edits{{0, 0.25F, 2}}, .presence_penalty = 1, .allowed = mask, .uniform = 0.3},
        SampleSpec{.temperature = 0.1, .top_k = 50, .top_p = 0.8, .uniform = 0.7}}) {
    sampler.start({spec});
    if (sampler.collect()[0] == Sampler().sample(logits.row(0), spec)) continue;
    fail("self-check failed: the GPU samples otherwise than the CPU");
  }
}

void check_overlapped_launches(Backend& backend, const Capacity& capacity) {
  const auto logits_with = [&](FixedBatch::Hooks hooks) {
    std::vector<std::byte> bits;
    hooks.on_logits = [&](size_t /*sequence*/, size_t /*position*/, std::span<const float> row) {
      bits.assign(std::as_bytes(row).begin(), std::as_bytes(row).end());
    };
    const std::vector<TokenId> tokens{1, 0, 1};
    FixedBatch(backend, capacity, 1, tokens.size())
        .append({&tokens, 1}, FixedBatch::Wanted::kLast, hooks);
    return bits;
  };
  const std::vector<std::byte> overlapped = logits_with({});
  if (overlapped == logits_with({.on_trace = [](const Trace&, const Step&) {}})) return;
  fail("self-check failed: the logits change when kernels overlap; set ISOLINE_CUDA_OVERLAP=0");
}

}  // namespace isoline::backends::cuda
