#include "backends/cuda/variant_check.h"

#include <algorithm>
#include <numeric>

#include "base/random.h"

namespace isoline::backends::cuda {
namespace {

constexpr size_t kCheckedRows = 72;  // They reach into every warp of the largest tile.
constexpr size_t kCheckedChannels = 128;

void write_value(const Program& program, const Stream& stream, graph::ValueId value, size_t rows,
                 const std::function<float(size_t)>& element) {
  const Rows& to = program.rows_of(value);
  std::vector<float> floats(rows * to.stride / size_of(to.type));
  for (size_t i = 0; i < floats.size(); ++i) floats[i] = element(i);
  std::vector<std::byte> bytes(rows * to.stride);
  narrow(floats, to.type, bytes.data());
  stream.upload(to.data, bytes);
}

void randomize(const Program& program, const Stream& stream, graph::ValueId value, size_t rows,
               size_t seed = 0) {
  write_value(program, stream, value, rows, [random = RandomStream(value + seed)](size_t element) {
    return static_cast<float>(random.uniform(element) - 0.5);
  });
}

// The bits of the first channels of the group's results.
std::vector<uint32_t> results_of(const Program& program, const Stream& stream, size_t index,
                                 const Bucket& bucket) {
  const graph::Group& group = program.groups()[index];
  const size_t rows = bucket.tokens;
  const auto marker = static_cast<float>(*bucket.variant);  // Shows what a kernel leaves unwritten.
  for (const graph::ValueId output : group.outputs) {
    write_value(program, stream, output, rows, [&](size_t /*i*/) { return marker; });
  }
  for (const Launcher& launch : program.launchers(index).launchers) launch(stream, bucket);
  std::vector<uint32_t> bits;
  for (const graph::ValueId output : group.outputs) {
    const Matrix all = read_value(program, stream, output, rows);
    for (size_t row = 0; row < rows; ++row) {
      for (const float x : all.row(row).first(std::min(all.columns(), kCheckedChannels))) {
        bits.push_back(std::bit_cast<uint32_t>(x));
      }
    }
  }
  return bits;
}

}  // namespace

Matrix read_value(const Program& program, const Stream& stream, graph::ValueId value, size_t rows) {
  const Rows& from = program.rows_of(value);
  std::vector<std::byte> bytes(rows * from.stride);
  stream.download(bytes, from.data);
  stream.wait();
  Matrix matrix(rows, program.graph().values[value].width);
  for (size_t row = 0; row < rows; ++row)
    widen(from.type, &bytes[row * from.stride], matrix.row(row));
  return matrix;
}

void check_tiles(const Program& program, StepBuffer& steps, const Stream& stream) {
  std::set<std::string> seen;
  for (size_t i = 0; i < program.groups().size(); ++i) {
    const std::set<std::string>& families = program.launchers(i).matmul_families;
    if (std::ranges::includes(seen, families)) continue;
    seen.insert(families.begin(), families.end());

    const graph::Group& group = program.groups()[i];
    const size_t rows = std::min(kCheckedRows, program.most_rows(group.outputs[0]));
    Bucket bucket = steps.upload(
        {.tokens = std::vector<TokenId>(rows), .outputs = checkpoint::consecutive_rows(0, rows)});
    bucket.most_channels = kCheckedChannels;
    for (const graph::ValueId input : group.inputs) randomize(program, stream, input, rows);
    bucket.variant = 0;
    const std::vector<uint32_t> expected = results_of(program, stream, i, bucket);
    while (++*bucket.variant < kMostTiles) {
      if (results_of(program, stream, i, bucket) == expected) continue;
      fail("self-check failed at {}: the {} matmul gives other bits with tile {} than with tile 0",
           group.principal(group.outputs[0]).name, *families.begin(), *bucket.variant);
    }
  }
}

void check_split_decoding(const Program& program, StepBuffer& steps, const Stream& stream) {
  constexpr size_t kLength = kSegmentKeys + 9;
  const auto group = std::ranges::find(program.groups(), graph::Group::Pattern::kAttention,
                                       &graph::Group::pattern);
  std::vector<BlockId> blocks(ceil_div(kLength + 1, kBlockTokens));
  if (group == program.groups().end() || program.capacity().blocks < blocks.size()) return;
  std::iota(blocks.begin(), blocks.end(), 0);

  const auto attend = [&](size_t position, size_t rows, bool splits) {
    Step step;
    step.add(std::vector<TokenId>(rows), position, blocks, 0);
    Bucket bucket = steps.upload(step, splits);
    bucket.variant = splits ? 1 : 0;
    for (const graph::ValueId input : group->inputs)
      randomize(program, stream, input, rows, position);
    return results_of(program, stream, group - program.groups().begin(), bucket);
  };
  for (size_t done = 0; done < kLength; done += program.capacity().tokens) {
    attend(done, std::min(program.capacity().tokens, kLength - done), /*splits=*/false);
  }
  if (attend(kLength, 1, /*splits=*/true) == attend(kLength, 1, /*splits=*/false)) return;
  fail("self-check failed at {}: split decoding gives other bits", group->nodes.back()->name);
}

void check_sampler(const Program& program, DeviceSampler& sampler, const Stream& stream) {
  randomize(program, stream, program.graph().logits, 1);
  const Matrix logits = read_value(program, stream, program.graph().logits, 1);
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

}  // namespace isoline::backends::cuda
