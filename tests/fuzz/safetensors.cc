// Headers, the index of shards, and the tensors of a matrix in any scheme or of a stack of
// experts.

#include "checkpoint/weight_store.h"
#include "fuzz/driver/input.h"

namespace isoline::fuzz {
namespace {

using checkpoint::Module;

void take_all(checkpoint::WeightStore& store, const JsonFields& sizes) {
  const auto size = [&](const char* key) { return 1 + (sizes.get<size_t>(key, 1) - 1) % 256; };
  const size_t rows = size("rows");
  const size_t columns = size("columns");
  const auto take = [&](const std::string& name, size_t outputs, size_t inputs) {
    const checkpoint::Weight weight =
        store.take_matrix({name, Module::Role::kProjection, outputs, inputs});
    check(weight.read_all().size() == outputs * inputs, "a matrix has the size asked for");
  };
  if (sizes.has("heads")) store.take_cache_scales("attn", size("heads"));
  if (!sizes.has("experts")) return take("m", rows, columns);
  store.unstack({"e", size("experts"), columns, rows});
  for (size_t i = 0; i < size("experts"); ++i) {
    take(fmt::format("e.{}.gate_proj", i), rows, columns);
    take(fmt::format("e.{}.up_proj", i), rows, columns);
    take(fmt::format("e.{}.down_proj", i), columns, rows);
  }
}

}  // namespace

void run(const Input& input) {
  const test::TemporaryFolder folder;
  keep_paths_inside(input[checkpoint::kWeightIndexFile]);
  input.write(folder, {checkpoint::kSingleWeightFile, checkpoint::kWeightIndexFile});
  if (input.has("header"))
    folder.write(checkpoint::kSingleWeightFile, with_length(input["header"]) + input["data"]);
  for (const std::string name : {"model", "a", "b"}) {
    if (input.has(name)) folder.write(name + ".safetensors", safetensors_of(input.fields(name)));
  }

  auto store = checkpoint::WeightStore::open(
      {folder.path()}, checkpoint::read_checkpoint_tensors({folder.path()}),
      checkpoint::read_quant_config(input.fields("config.json"), FolderFiles(folder.path())),
      checkpoint::Contents::kWeights);
  take_all(store, input.fields("sizes"));
  store.finish();
}

}  // namespace isoline::fuzz
