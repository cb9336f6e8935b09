#include "config/device_flags.h"

#include <memory>

#include "base/strings.h"
#include "config/engine_flags.h"
#include "config/values.h"

namespace isoline::config {
namespace {

constexpr size_t kMaxBuckets = 64;

// It takes numbers, or a list in JSON, in place of any that came before this table.
Flag list_flag(const char* name, const char* help, std::vector<size_t>& sizes) {
  const auto is_first = std::make_shared<bool>(true);
  return {name, "N...", help, [&sizes, is_first](Text text) {
            if (std::exchange(*is_first, false)) sizes.clear();
            for (const std::string_view size : split(text, "[], ")) {
              sizes.push_back(parse_size(std::string(size), 1, kMaxLength));
            }
            if (sizes.size() > kMaxBuckets) reject("has more than {} buckets", kMaxBuckets);
          }};
}

Flags noted(Flags flags, backends::DeviceOptions& options) {
  for (Flag& flag : flags) {
    flag.set = [&options, name = flag.name(), set = flag.set](Text text) {
      options.flags_given.insert(name);
      set(text);
    };
  }
  return flags;
}

}  // namespace

Flags device_flags(loading::Options& options) {
  backends::DeviceOptions& accelerator = options.device;
  const Flags own{
      {"--device", "DEVICE",
       "cpu, cuda, neuron, pjrt, or reference for plain and slow float32 loops (default: auto, a "
       "GPU or Neuron device that can serve the model, and else the CPU)",
       [&](Text text) {
         using Kind = backends::DeviceOptions::Kind;
         using enum Kind;
         options.device.kind = parse_choice<Kind>(text, {{"auto", kCpu},
                                                         {"cpu", kCpu},
                                                         {"reference", kReference},
                                                         {"pjrt", kPjrt},
                                                         {"neuron", kPjrt},
                                                         {"cuda", kCuda}});
         accelerator.vendor = text;
         accelerator.is_automatic = text == "auto";
       }},
      {"--numerics", "NUMERICS",
       "portable gives the same bits on every CPU and GPU (default on a CPU); native uses the "
       "faster rounding of the tensor cores or of AMX (default on a GPU)",
       [&](Text text) {
         using Numerics = backends::DeviceOptions::Numerics;
         accelerator.numerics = parse_choice<Numerics>(
             text, {{"native", Numerics::kNative}, {"portable", Numerics::kPortable}});
       }},
      {"--cpu-moe", "", "On a GPU: keep all experts on the CPU",
       [&](Text) { options.cpu_moe_layers = SIZE_MAX; }},
      {"--n-cpu-moe", "N", "On a GPU: keep the experts of the first N layers on the CPU",
       [&](Text text) { options.cpu_moe_layers = parse_size(text, 0, kMaxLength); }},
      {"--device-ids", "IDS",
       "GPUs by number or UUID, with commas between them. Numbers count among those in "
       "CUDA_VISIBLE_DEVICES",
       [&](Text text) { accelerator.gpu_ids = text; }},
      {"--pjrt-plugin", "FILE", "The plug-in's library",
       [&](Text text) { accelerator.plugin = text; }},
      switch_flag("--trust-remote-code",
                  "Run the accelerator's executables that a compiled model on the hub holds. A "
                  "checkpoint's Python is never run",
                  accelerator.trusts_hub),
  };
  const Flag cache{"--program-cache", "FOLDER",
                   "Where an accelerator's executables are kept, or off (default: "
                   "~/.cache/isoline/programs)",
                   [&](Text text) { accelerator.cache = text; }};
  return join({own, noted({cache}, accelerator), bucket_flags(accelerator)});
}

Flags bucket_flags(backends::DeviceOptions& options) {
  backends::pjrt::BucketSettings& buckets = options.buckets;
  const Flags flags{
      switch_flag(
          "--enable-bucketing",
          "Compile for several sizes, and not only the largest (default, but for isoline run)",
          buckets.enabled),
      list_flag("--context-encoding-buckets", "Tokens in a pass of prefill", buckets.prefill),
      list_flag("--token-generation-buckets", "Lengths of context", buckets.contexts),
      list_flag("--vision-buckets", "Patches of an image; the last is also the most",
                buckets.patches),
      {"--tkg-batch-size", "N", "Sequences in a pass of decoding (default: 1, 4, 16 and 64)",
       [&](Text text) { buckets.decode_batch = parse_size(text, 1, kMaxSequences); }},
  };
  return noted(flags, options);
}

}  // namespace isoline::config
