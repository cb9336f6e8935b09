#include "checkpoint/file_names.h"

#include <algorithm>

#include "base/strings.h"

namespace isoline::checkpoint {
namespace {

bool is_numbered(std::string_view file, std::string_view before, std::string_view after) {
  if (!file.starts_with(before)) return false;
  file.remove_prefix(before.size());
  return file.ends_with(after) && parse_number<size_t>(file.substr(0, file.size() - after.size()));
}

}  // namespace

bool holds_packed_weights(std::string_view file) { return is_numbered(file, "weights-", ".bin"); }

bool holds_program(std::string_view file) {
  if (!file.starts_with(kProgramsFolder)) return false;
  file.remove_prefix(kProgramsFolder.size());
  return file.substr(std::min(file.size(), file.find_first_not_of("0123456789abcdef-"))) == ".bin";
}

bool belongs_to_compiled_model(std::string_view file) {
  const auto is_of_adapter = [&](const char* part) {
    return is_numbered(file, "adapters/", std::string("/") + part);
  };
  return file == kLayoutsFile || holds_packed_weights(file) || holds_program(file) ||
         std::ranges::count(kTokenizerFiles, file) + std::ranges::count(kSettingsFiles, file) > 0 ||
         std::ranges::any_of(kAdapterFiles, is_of_adapter);
}

bool has_neuron_artifacts(const std::filesystem::path& folder) {
  return std::ranges::any_of(std::array{"neuron_config.json", "model.pt", "text_model/model.pt"},
                             [&](const char* file) {
                               std::error_code unreadable;
                               return exists(folder / file, unreadable);
                             });
}

}  // namespace isoline::checkpoint
