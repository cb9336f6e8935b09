#include "loading/compiling/compile.h"

#include <fmt/format.h>

#include <set>

#include "artifact/checksum.h"
#include "artifact/compiled_model.h"
#include "artifact/damage.h"
#include "artifact/weight_writer.h"
#include "backends/interface/step.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/stopwatch.h"
#include "base/version.h"
#include "checkpoint/content_digest.h"
#include "checkpoint/file_names.h"
#include "collective/world.h"
#include "loading/compiling/compiled_inputs.h"
#include "loading/executor/adapter_loading.h"
#include "loading/executor/executor.h"
#include "loading/model/identity.h"

namespace isoline::loading {
namespace {

namespace fs = std::filesystem;
using artifact::Manifest;

// What has gone into the folder need not be applied, or even exist, any more.
Options pointed_at(Options options, const fs::path& folder) {
  const Options neutral;
  options.model = folder;
  options.dummy_weights = false;
  options.hf_overrides = neutral.hf_overrides;
  options.tokenizer = options.tokenizer_revision = options.chat_template = std::nullopt;
  return options;
}

std::string model_card(const ModelSource& source, const Manifest& manifest) {
  std::set<std::string> formats;
  for (const graph::Weight& matrix : all_matrices(source)) {
    const bool is_rounded = !matrix.quantization() && manifest.origin.rounded;
    formats.insert(is_rounded ? std::string(name_of(source.dtype)) : matrix.format());
  }
  std::string flags;
  for (const auto& [flag, value] : manifest.defaults)
    flags += fmt::format("    {} {}\n", flag, value);
  return fmt::format(
      "---\nlibrary_name: isoline\npipeline_tag: {}\n---\n\n# A {} model, compiled for isoline\n\n"
      "    isoline serve FOLDER_OR_NAME\n\n"
      "It needs no other file. It runs on any CPU, at any parallel degree, with isoline {} or "
      "later.\nThe licence of the checkpoint that it was made from applies.\n\n"
      "- Weights: {}\n- Adapters: {}\n- Compiled by isoline {}\n{}{}",
      source.pooling ? "feature-extraction" : "text-generation", source.model.family,
      manifest.needs_release(), fmt::join(formats, "; "), manifest.adapters.size(),
      manifest.release, flags.empty() ? "" : "\nIts defaults, which flags override:\n\n", flags);
}

// A card ends with its checksum, so that compiling again can tell if somebody has edited it.
std::string sealed(const std::string& card) {
  return fmt::format("{}\n<!-- {} -->\n", card, artifact::checksum_of(card));
}

std::optional<std::string> edited_card(const fs::path& folder) {
  const FolderFiles files(folder);
  if (!files.has(artifact::kCardFile)) return std::nullopt;
  std::string card = files.read_bytes(artifact::kCardFile);
  if (card == sealed(card.substr(0, card.rfind("\n<!-- ")))) return std::nullopt;
  log::warning("{} may have been edited, so it is kept; delete it, and the next compile writes one",
               files.path_of(artifact::kCardFile));
  return card;
}

class Compiler {
 public:
  explicit Compiler(const Options& options)
      : options_(options), source_(options), pool_(options.threads.value_or(usable_cores())) {
    // Flags that no server would accept are refused before the work.
    const InputProcessor language(source_, options);
    wanted_length(source_.model.max_positions, options);
    inputs_.emplace(source_, options);
  }

  // Why the folder will not do, if it will not.
  std::optional<std::string> examine(const fs::path& folder) {
    try {
      const std::optional<Manifest> manifest = Manifest::read(folder);
      if (!manifest) return folder.string() + " holds no compiled model";
      std::string& weights = inputs_->origin.weights;
      if (weights.empty()) weights = identify_weights(source_, pool_);
      if (const auto found = inputs_->differences(*manifest); !found.empty()) {
        return fmt::format("{} is stale: {}", folder.string(), fmt::join(found, "; "));
      }
      const artifact::CompiledModel whole(folder, *manifest, checkpoint::Contents::kWeights, pool_);
      if (source_.model.mtp_head &&
          !whole.catalog(/*in_place=*/true).weights.contains(all_matrices(source_).back().name())) {
        return folder.string() + " is stale: it lacks the MTP head";
      }
      return std::nullopt;
    } catch (const artifact::Damage& damage) {
      return damage.what();
    }
  }

  void write(artifact::StagingDir& staging, const Defaults& defaults, const fs::path& target) {
    artifact::PackingPlan plan{all_matrices(source_), rounding_of(source_), source_.taken};
    for (const graph::Weight& matrix : plan.matrices) plan.rest.weights.erase(matrix.name());
    // A family may take a matrix only to derive others from it.
    std::erase_if(plan.rest.weights, [&](const auto& entry) {
      if (entry.second.quantization()) plan.matrices.push_back(entry.second);
      return entry.second.quantization().has_value();
    });
    const artifact::FileRecords records = write_weights(plan, staging);
    Manifest manifest{std::string(version()), inputs_->origin, defaults, inputs_->adapters,
                      records};
    manifest.format = artifact::oldest_format_for(plan);
    const auto add_files = [&](const std::map<std::string, std::string>& files) {
      for (const auto& [name, contents] : files) {
        staging.create(name)->append(contents);
        manifest.files[name] = {contents.size(), artifact::checksum_of(contents)};
      }
    };
    add_files(inputs_->files);
    staging.create(checkpoint::kManifestFile)->append(manifest.text());
    manifest.results = check(plan, staging.folder());
    add_files(programs(staging.folder()));
    staging.create(checkpoint::kManifestFile)->append(manifest.text());
    staging.create(artifact::kCardFile)
        ->append(edited_card(target).value_or(sealed(model_card(source_, manifest))));
    staging.commit();

    size_t bytes = 0;
    for (const auto& [name, record] : manifest.files) bytes += record.bytes;
    log::info("compiled {} into {} in {:.1f} s: {}", options_.model, target.string(),
              stopwatch_.seconds(), format_bytes(bytes));
  }

 private:
  // Identifies the checkpoint on the way, unless that is done.
  artifact::FileRecords write_weights(artifact::PackingPlan plan,
                                      const artifact::StagingDir& staging) {
    std::string& identity = inputs_->origin.weights;
    identity = source_.checkpoint->known_identity().value_or(identity);
    if (!identity.empty()) return artifact::write_weights(plan, staging, pool_);

    checkpoint::ContentDigest digest(source_.checkpoint->tensors());
    const auto module_of = [](const graph::Weight& matrix) {
      return matrix.name().substr(0, matrix.name().rfind('.') + 1);
    };
    ThreadPool alone(1);
    plan.before_reading = [&](const graph::Weight& matrix) {
      digest.read(module_of(matrix), alone);
    };
    // Where the page cache cannot hold both, it should keep what the checks are about to read.
    size_t bytes = 0;
    for (const auto& [name, weight] : source_.taken.weights) bytes += weight.bytes();
    for (const graph::Weight& matrix : plan.matrices) bytes += matrix.bytes();
    if (bytes > available_memory()) {
      plan.after_reading = [&](const graph::Weight& matrix) { digest.evict(module_of(matrix)); };
    }
    artifact::FileRecords records = artifact::write_weights(plan, staging, pool_);
    identity = short_hex(digest.finish(pool_));
    return records;
  }

  // The weights are held to the checkpoint, and then the kernels to the weights.
  artifact::Results check(const artifact::PackingPlan& plan, const fs::path& folder) {
    Options trial = pointed_at(options_, folder);
    trial.device = {};
    trial.parallel = {.tensor = 1, .ignores_launcher = true};
    trial.self_check = std::max(trial.self_check, verify::Depth::kQuick);
    trial.map_weights = trial.may_outgrow_memory = true;
    trial.skip_tokenizer_init |= !text::Tokenizer::is_among(FolderFiles(folder));
    trial.max_model_len = std::min(backends::kBlockTokens, source_.model.max_positions);
    trial.max_num_seqs = 1;
    trial.speculation = {};
    if (source_.model.mtp_head) trial.speculation = options_.speculation;
    trial.max_num_batched_tokens = backends::kBlockTokens;
    trial.memory_utilization.reset();
    trial.kv_cache_memory_bytes = trial.num_blocks_override = std::nullopt;
    Executor executor(trial);
    artifact::check_written(plan, executor.source().taken, pool_);
    for (size_t i = 0; i < trial.lora.adapters.size(); ++i) {
      AdapterSource adapter = trial.lora.adapters[i];
      adapter.path = folder / artifact::adapter_folder(i);
      const CheckedAdapter checked(executor, adapter);
    }
    return executor.results();
  }

  // A server that is about to start will compile them anyway, and keep them in its cache.
  std::map<std::string, std::string> programs(const fs::path& folder) const {
    std::map<std::string, std::string> files;
    if (!options_.device_traits().has_static_shapes || !options_.compile.only ||
        collective::find_launch()) {
      return files;
    }
    const Executor executor(pointed_at(options_, folder));
    for (auto& [name, contents] : executor.placement().device->export_programs()) {
      files[std::string(checkpoint::kProgramsFolder) + name] = std::move(contents);
    }
    return files;
  }

  Stopwatch stopwatch_;
  Options options_;
  ModelSource source_;
  ThreadPool pool_;
  std::optional<CompiledInputs> inputs_;
};

// Whether the folder now holds the model.
bool provide(const Options& options, const Defaults& defaults, const fs::path& folder) {
  const CompileOptions& wish = options.compile;
  const auto do_without = [&](const std::string& reason) {
    if (wish.only && !checkpoint::has_neuron_artifacts(folder)) fail("{}", reason);
    log::warning("{}; serving from the checkpoint", reason);
    return false;
  };
  const bool is_compiled = exists(folder / checkpoint::kManifestFile);
  const std::optional<std::string> foreign = artifact::why_not_ours(folder);
  if (foreign && !is_compiled) return do_without(*foreign + ", and is left untouched");
  if (wish.skip && !is_compiled)
    fail("--skip-compile: {} holds no compiled model", folder.string());
  if (wish.skip && !fs::exists(options.model)) {
    log::info("{} is not a folder here, so {} is not compared with it", options.model,
              folder.string());
    return true;
  }

  Compiler compiler(options);
  const std::optional<std::string> problem = compiler.examine(folder);
  if (!problem) return true;
  if (wish.skip) fail("--skip-compile: {}", *problem);
  log::info("{}; compiling", *problem);
  try {
    artifact::StagingDir staging(folder);
    // Another process may have done it while this one waited.
    if (compiler.examine(folder)) compiler.write(staging, defaults, folder);
    return true;
  } catch (const std::runtime_error& error) {
    return do_without(error.what());
  }
}

}  // namespace

void compile(const Options& options, const Defaults& defaults, const fs::path& folder) {
  artifact::StagingDir staging(folder);
  Compiler(options).write(staging, defaults, folder);
}

void use_compiled_folder(Options& options, const Defaults& defaults) {
  const std::optional<std::string> folder = options.compile.folder;
  if (!folder || !provide(options, defaults, *folder)) return;
  log::info("using the compiled model in {}", *folder);
  options = pointed_at(options, *folder);
}

}  // namespace isoline::loading
