#include "config/lora_flags.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/json_fields.h"
#include "config/engine_flags.h"
#include "config/values.h"

namespace isoline::config {
namespace {

namespace fs = std::filesystem;

constexpr std::array kMootLoraFlags{
    FlagGroup{"fully-sharded-loras specialize-active-lora enable-lora-embedding-modules "
              "enable-tower-connector-lora lora-extra-vocab-size= lora-split-k-reduction= "
              "enable-mixed-moe-lora-format max-lora-cls-labels=",
              "every adapter runs whole, in one way"},
    FlagGroup{"max-expert-lora-rank=", "--max-lora-rank limits experts too"},
};

constexpr std::array kRefusedLoraFlags{
    FlagGroup{"lora-target-modules=...", "an adapter is applied whole, or not at all"},
    FlagGroup{"default-mm-loras={}", "a request gets only the adapter that it names"},
    FlagGroup{"enable-moe-shared-loras", "each expert has its own adapter matrices"},
};

void add(loading::LoraOptions& options, loading::AdapterSource source) {
  if (source.name.empty() || source.name.size() > loading::kMaxAdapterNameBytes ||
      source.path.empty()) {
    reject("needs a path, and a name of 1 to {} bytes", loading::kMaxAdapterNameBytes);
  }
  // vllm-neuron's users name an adapter both in a flag and in a file.
  const auto known =
      std::ranges::find(options.adapters, source.name, &loading::AdapterSource::name);
  if (known == options.adapters.end()) return options.adapters.push_back(std::move(source));
  if (known->is_default) {
    *known = std::move(source);
    return;
  }
  std::error_code unreadable;
  if (known->path != source.path && !fs::equivalent(known->path, source.path, unreadable)) {
    fail("two adapters are called '{}'", source.name);
  }
  known->any_rank = known->any_rank || source.any_rank;
}

loading::AdapterSource split_at(Text text, char separator) {
  const size_t at = text.find(separator);
  if (at == text.npos) reject("must be NAME{}PATH, not '{}'", separator, text);
  return {text.substr(0, at), text.substr(at + 1)};
}

loading::AdapterSource parse_module(Text text) {
  if (!text.starts_with('{')) return split_at(text, '=');
  const JsonFields module = JsonFields::parse(text, "has a value that");
  module.allow_only({"name", "path", "base_model_name"});
  loading::AdapterSource source;
  source.name = module.require<std::string>("name");
  source.path = module.require<std::string>("path");
  source.parent = module.get<std::string>("base_model_name");
  return source;
}

// As in NxD Inference, the limits grow to fit the adapters that are named this way.
void add_neuron(loading::LoraOptions& options, loading::AdapterSource source, bool on_device) {
  source.any_rank = true;
  add(options, std::move(source));
  options.enabled = true;
  if (on_device) ++options.least_per_step;
  ++options.least_resident;
}

void read_adapter_file(const fs::path& path, loading::LoraOptions& options) {
  const JsonFields file = JsonFields::read(path);
  file.allow_only({"lora-ckpt-dir", "lora-ckpt-paths", "lora-ckpt-paths-cpu"});
  const fs::path folder = file.get<std::string>("lora-ckpt-dir", "");
  std::map<std::string, std::string> seen;
  for (const std::string key : {"lora-ckpt-paths", "lora-ckpt-paths-cpu"}) {
    const auto paths = file.get<JsonFields>(key);
    for (const std::string& name : paths ? paths->keys() : std::vector<std::string>()) {
      fs::path adapter = folder / paths->require<std::string>(name);
      const fs::path beside_file = path.parent_path() / adapter;
      if (!fs::exists(adapter) && fs::exists(beside_file)) adapter = beside_file;
      // The second list may repeat the first.
      if (std::exchange(seen[name], adapter) == adapter) continue;
      add_neuron(options, {name, adapter}, key == "lora-ckpt-paths");
    }
  }
  if (seen.empty()) file.reject("lora-ckpt-paths", "lists no adapter");
}

Flags limits(loading::LoraOptions& options) {
  return {
      switch_flag("--enable-lora", "Serve LoRA adapters beside the base model", options.enabled),
      {"--max-loras", "N", "Most adapters in a step; the base model does not count (default: 1)",
       [&](Text text) { options.max_loras = parse_size(text, 1, kMaxSequences); }},
      {"--max-cpu-loras", "N",
       "Most adapters in memory; the others are read when wanted (default: --max-loras)",
       [&](Text text) { options.max_cpu_loras = parse_size(text, 1, kMaxLength); }},
      {"--max-lora-rank", "N", "Refuse adapters of a higher rank (default: 16)",
       [&](Text text) { options.max_rank = parse_size(text, 1, kMaxSequences); }},
  };
}

}  // namespace

Flags vllm_lora_flags(loading::LoraOptions& options) {
  const Flags own{
      {"--lora-modules", "NAME=PATH...",
       "Adapters, from folders or the hub; or each as JSON with name, path and base_model_name",
       [&](Text text) { add(options, parse_module(text)); }},
      {"--lora-dtype", "TYPE", "auto: adapters are rounded as --dtype rounds the model",
       [](Text text) { parse_choice<bool>(text, {{"auto", true}}); }},
  };
  return join({limits(options), own, expand(kMootLoraFlags, moot_flag),
               expand(kRefusedLoraFlags, refused_flag)});
}

Flags neuron_lora_flags(loading::LoraOptions& options) {
  const auto path_flag = [&](const char* name, const char* help, bool on_device) {
    return Flag{
        .names = name,
        .value = "ID:PATH",
        .help = help,
        .set = [&, on_device](Text text) { add_neuron(options, split_at(text, ':'), on_device); },
        .repeats = true};
  };
  const Flags own{
      path_flag("--lora-ckpt-path", "An adapter; once for each", true),
      path_flag("--lora-ckpt-path-cpu", "One that takes turns with the others", false),
      {"--lora-ckpt-json", "FILE", "A file that lists adapters",
       [&](Text text) { read_adapter_file(text, options); }},
      moot_flag("--enable-dynamic-multi-lora", "", "adapters always take turns when they must"),
      moot_flag("--target-modules", "NAME...", "each adapter's own config names its modules"),
  };
  return join({limits(options), own});
}

void settle_lora(loading::LoraOptions& options) {
  if (!options.enabled)
    std::erase_if(options.adapters, std::mem_fn(&loading::AdapterSource::is_default));
  if (!options.enabled && !options.adapters.empty())
    throw UsageError("--lora-modules needs --enable-lora");
  if (options.max_cpu_loras && *options.max_cpu_loras < options.max_loras) {
    throw UsageError(fmt::format("--max-cpu-loras {} is less than --max-loras {}",
                                 *options.max_cpu_loras, options.max_loras));
  }
}

}  // namespace isoline::config
