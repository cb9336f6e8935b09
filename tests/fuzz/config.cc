// A model's settings, as far as a graph of dummy weights; and an adapter's, as far as binding it.

#include "base/cancellation.h"
#include "base/json.h"
#include "checkpoint/adapter/adapter_files.h"
#include "fuzz/driver/input.h"
#include "graph/bind_adapter.h"
#include "loading/input/input_processor.h"
#include "models/qwen_vision/processor.h"

namespace isoline::fuzz {
namespace {

// Models up to the limits are valid, and take too long to build over and over.
void keep_small(const Json& value) {
  if (!value.is_object()) return;
  for (const auto& [key, member] : value.items()) {
    const bool repeats =
        key == "depth" || key.ends_with("_layers") || key == "n_layer" || key.ends_with("_experts");
    const bool widens = key == "hidden_size" || key == "head_dim";
    const double number = member.is_number() ? member.get<double>() : 0;
    if ((repeats && number > 8 && number <= (key.ends_with("_experts") ? 0x1p17 : 1024)) ||
        (widens && number > 4096 && number <= 0x1p24)) {
      fail("too large to try");
    }
    keep_small(member);
  }
}

void try_sizes(const media::Processor& processor) {
  // A GIF of one pixel. Its size is worked out, and then refused before it takes any memory.
  constexpr char kImage[] = "GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;";
  try {
    processor.read(media::MultiModalItem::Kind::kImage, {kImage, sizeof kImage - 1}, SIZE_MAX,
                   [](size_t, media::Size, size_t) { throw Cancelled(); });
  } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch)
  }
  if (const auto* qwen = dynamic_cast<const models::qwen_vision::Processor*>(&processor))
    qwen->frame_size({7, 900}, qwen->sample_frames({.frames = 50, .frames_per_second = 25}).size());
}

}  // namespace

void run(const Input& input) {
  keep_small(input.fields("config.json").json());
  keep_small(input.fields("--hf-overrides").json());
  keep_paths_inside(input["modules.json"]);
  const test::TemporaryFolder folder;
  input.write(folder, {"config.json", checkpoint::kModelOptFile, checkpoint::kGptqFile,
                       "generation_config.json", "processor_config.json",
                       "preprocessor_config.json", "video_preprocessor_config.json", "modules.json",
                       "1_Pooling/config.json", checkpoint::kAdapterConfigFile});

  loading::Options options{.model = folder.path(), .dummy_weights = true};
  if (input.has("--hf-overrides")) options.hf_overrides = input["--hf-overrides"];
  if (input.has("--quantization")) options.quantization = input["--quantization"];
  if (input.has("mtp")) options.speculation.method = loading::SpeculationOptions::Method::kMtp;
  const loading::ModelSource source(options);
  const loading::InputProcessor language(source, options);
  if (source.processor) try_sizes(*source.processor);

  if (!input.has(checkpoint::kAdapterConfigFile)) return;
  folder.write(checkpoint::kAdapterWeightFile, safetensors_of(input.fields("adapter")));
  const checkpoint::AdapterFiles files(folder.path());
  ThreadPool pool(1);
  graph::bind_adapter(source.model.graph, files.config(), files.read().tensors, pool);
}

}  // namespace isoline::fuzz
