#include "backends/cuda/variant_check.h"

#include <algorithm>
#include <numeric>

#include "backends/interface/fixed_batch.h"
#include "base/random.h"

namespace isoline::backends::cuda {
namespace {

constexpr size_t kCheckedRows = 72;  // They reach into every warp of the largest tile.
constexpr size_t kCheckedChannels = 128;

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
      for (const float x : all.row(row).first(std::min(all.columns(), kCheckedChannels))) {
        bits.push_back(std::bit_cast<uint32_t>(x));
      }
    }
  }
  return bits;
}

void check_tiles_of(const graph::Group& group, const Program& program, StepBuffer& steps) {
  const size_t rows = std::min(kCheckedRows, program.most_rows(group.outputs[0]));
  Bucket bucket = steps.upload(
      {.tokens = std::vector<TokenId>(rows), .outputs = checkpoint::consecutive_rows(0, rows)});
  bucket.most_channels = kCheckedChannels;
  for (const graph::ValueId input : group.inputs) randomize(program, input, rows);
  if (const graph::Node& first = *group.nodes[0]; first.as<graph::Dispatch>() != nullptr) {
    // Every row goes to the first experts.
    write_value(program, first.inputs[1], rows,
                [](size_t /*row*/, size_t slot) { return static_cast<float>(slot); });
  }
  bucket.variant = 0;
  const std::vector<uint32_t> expected = results_of(program, group, bucket, 0);
  while (++*bucket.variant < kMostTiles) {
    if (results_of(program, group, bucket, 1) == expected) continue;
    fail("self-check failed at {}: its matmul gives other bits with tile {} than with tile 0",
         group.principal(group.outputs[0]).name, *bucket.variant);
  }
}

}  // namespace

void check_tiles(const Program& program, StepBuffer& steps) {
  std::set<std::string> seen;
  std::set<graph::ValueId> sorted;
  for (size_t i = 0; i < program.groups().size(); ++i) {
    const graph::Node& first = *program.groups()[i].nodes[0];
    // Of the groups that share routes, only the first sorts them.
    if (!experts_of(first.op).empty() &&
        (!sorted.insert(first.inputs[1]).second || first.as<graph::Combine>() != nullptr)) {
      continue;
    }
    const std::set<std::string>& families = program.launchers(i).matmul_families;
    if (std::ranges::includes(seen, families)) continue;
    seen.insert(families.begin(), families.end());
    check_tiles_of(program.groups()[i], program, steps);
  }
}

void check_split_decoding(const Program& program, StepBuffer& steps) {
  constexpr size_t kLength = kSegmentKeys + 9;
  const Capacity& capacity = program.options().capacity;
  const auto group = std::ranges::find(program.groups(), graph::Group::Pattern::kAttention,
                                       &graph::Group::pattern);
  std::vector<BlockId> blocks(ceil_div(kLength + 1, kBlockTokens));
  if (group == program.groups().end() || capacity.blocks < blocks.size()) return;
  std::iota(blocks.begin(), blocks.end(), 0);

  const auto attend = [&](size_t position, size_t rows, bool splits) {
    Step step;
    step.add(std::vector<TokenId>(rows), position, blocks, 0);
    const Bucket bucket = steps.upload(step, splits);
    for (const graph::ValueId input : group->inputs) randomize(program, input, rows, position);
    return results_of(program, *group, bucket, splits ? 1 : 0);
  };
  for (size_t done = 0; done < kLength; done += capacity.tokens) {
    attend(done, std::min(capacity.tokens, kLength - done), /*splits=*/false);
  }
  if (attend(kLength, 1, /*splits=*/true) == attend(kLength, 1, /*splits=*/false)) return;
  fail("self-check failed at {}: split decoding gives other bits", group->nodes.back()->name);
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
