#include "loading/compiling/compiled_inputs.h"

#include <algorithm>

#include "artifact/checksum.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/file_names.h"
#include "loading/executor/adapter_loading.h"
#include "loading/input/input_processor.h"
#include "loading/model/backend_options.h"
#include "loading/model/quantization_choice.h"

namespace isoline::loading {
namespace {

namespace fs = std::filesystem;
using FileContents = std::map<std::string, std::string>;

void add_present(FileContents& to, const Files& from, std::span<const char* const> names,
                 const std::string& prefix = "") {
  for (const char* name : names) {
    if (from.has(name)) to[prefix + name] = from.read_bytes(name);
  }
}

FileContents model_files(const ModelSource& source, const Options& options) {
  FileContents files;
  add_present(files, source.files(), checkpoint::kSettingsFiles);
  files["config.json"] = to_text(source.config.json(), 2) + '\n';
  if (!options.has_own_generation_config()) {
    add_present(files, FolderFiles(options.generation_config),
                std::array{"generation_config.json"});
  }
  add_present(files, *tokenizer_files(source, options), checkpoint::kTokenizerFiles);
  if (options.chat_template) {
    files["chat_template.jinja"] = read_given_template(*options.chat_template);
    files.erase("additional_chat_templates/tool_use.jinja");
  }
  return files;
}

}  // namespace

CompiledInputs::CompiledInputs(const ModelSource& source, const Options& options)
    : files(model_files(source, options)) {
  const artifact::Origin earlier = source.compiled ? source.compiled->origin : artifact::Origin{};
  origin.quantization =
      source.quantized_at_load ? quantization_asked(options) : earlier.quantization;
  origin.dtype = source.dtype;
  const auto is_rounded = [&](const graph::Weight& matrix) {
    return !matrix.quantization() && rounding_of(source).value_or(matrix.dtype()) != matrix.dtype();
  };
  origin.rounded = earlier.rounded || std::ranges::any_of(all_matrices(source), is_rounded);
  origin.pooling = source.pooling.has_value();

  for (const AdapterSource& adapter : options.lora.adapters) {
    const std::string prefix = artifact::adapter_folder(adapters.size()) + "/";
    const fs::path folder = locate_adapter(adapter, options);
    const checkpoint::AdapterFiles readable(folder);
    const bool needs_pickle = !exists(folder / checkpoint::kAdapterWeightFile);
    add_present(files, FolderFiles(folder),
                std::span(checkpoint::kAdapterFiles).first(needs_pickle ? 3 : 2), prefix);
    adapters.push_back(adapter.name);
  }
}

std::vector<std::string> CompiledInputs::differences(const artifact::Manifest& manifest) const {
  std::vector<std::string> found;
  const auto compare = [&](std::string_view what, std::string_view has, std::string_view wanted) {
    if (has == wanted) return;
    found.push_back(fmt::format("its {} is {}, not {}", what, has.empty() ? "none" : has,
                                wanted.empty() ? "none" : wanted));
  };
  const artifact::Origin& stored = manifest.origin;
  if (stored.weights != origin.weights) found.emplace_back("the checkpoint's tensors differ");
  compare("quantization", stored.quantization, origin.quantization);
  compare("dtype", name_of(stored.dtype), name_of(origin.dtype));
  compare("runner", stored.pooling ? "pooling" : "generate",
          origin.pooling ? "pooling" : "generate");
  if (manifest.adapters != adapters) found.emplace_back("the adapters' names differ");

  for (const auto& [name, contents] : files) {
    const auto record = manifest.files.find(name);
    if (record == manifest.files.end()) {
      found.push_back("it lacks " + name);
    } else if (record->second.checksum != artifact::checksum_of(contents)) {
      found.push_back(name + " differs");
    }
  }
  for (const auto& [name, record] : manifest.files) {
    const bool is_made = name == checkpoint::kLayoutsFile ||
                         checkpoint::holds_packed_weights(name) || checkpoint::holds_program(name);
    if (!is_made && !files.contains(name)) found.push_back(name + " is no longer wanted");
  }
  return found;
}

}  // namespace isoline::loading
