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

void check_variants(const Program& program, StepBuffer& steps, const Stream& stream) {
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
    for (const graph::ValueId input : group.inputs) {
      write_value(program, stream, input, rows, [random = RandomStream(input)](size_t element) {
        return static_cast<float>(random.uniform(element) - 0.5);
      });
    }
    bucket.variant = 0;
    const std::vector<uint32_t> expected = results_of(program, stream, i, bucket);
    while (++*bucket.variant < kMostTiles) {
      if (results_of(program, stream, i, bucket) == expected) continue;
      fail("self-check failed at {}: the {} matmul gives other bits with tile {} than with tile 0",
           group.principal(group.outputs[0]).name, *families.begin(), *bucket.variant);
    }
  }
}

}  // namespace isoline::backends::cuda
