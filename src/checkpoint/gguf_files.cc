#include "checkpoint/gguf_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/strings.h"

namespace isoline::checkpoint {
namespace {

constexpr std::string_view kGgufExtension = ".gguf";

struct PartName {
  explicit PartName(const std::string& path) : stem(path.substr(0, path.rfind('.'))) {
    constexpr size_t kLength = std::string_view("-00001-of-00002").size();
    if (stem.size() < kLength) return;
    const std::string end = stem.substr(stem.size() - kLength);
    const auto parts = parse_number<size_t>(end.substr(10));
    if (end[0] != '-' || !parse_number<size_t>(end.substr(1, 5)) || end.substr(6, 4) != "-of-" ||
        parts.value_or(0) == 0) {
      return;
    }
    count = parts;
    stem.resize(stem.size() - kLength);
  }

  std::string stem;
  std::optional<size_t> count;
};

// Publishers keep vision towers, MTP heads and calibration data in this format too.
bool holds_model(const std::string& file) {
  const std::string name = ascii_lower(std::filesystem::path(file).filename().string());
  return name.ends_with(kGgufExtension) && name.find("mmproj") == name.npos &&
         !name.starts_with("imatrix") && !name.ends_with("imatrix.gguf") &&
         !name.starts_with("mtp-") && !name.starts_with('.');
}

bool has_label(const std::string& file, const std::string& label) {
  const std::string stem =
      '-' + replace_all(replace_all(ascii_lower(PartName(file).stem), ".", "-"), "/", "-");
  return stem.ends_with('-' + label) ||
         (stem.ends_with('_' + label) && label.find('_') != label.npos);
}

// A file's name without its type, which is its last word.
std::string without_label(const std::string& file) {
  std::string stem = ascii_lower(PartName(std::filesystem::path(file).filename()).stem);
  stem.resize(std::min(stem.find_last_of("-."), stem.size()));
  return stem.ends_with("-ud") ? stem.substr(0, stem.size() - 3) : stem;
}

}  // namespace

bool is_gguf_file(const std::filesystem::path& path) {
  if (!is_regular_file(path)) return false;
  if (path.extension() == kGgufExtension) return true;
  std::string start(std::min<size_t>(kGgufMagic.size(), file_size(path)), '\0');
  File(path).read(0, std::as_writable_bytes(std::span(start)));
  return start == kGgufMagic;
}

std::vector<std::string> gguf_parts(const std::string& path) {
  const PartName name(path);
  if (!name.count) return {path};
  std::vector<std::string> parts;
  while (parts.size() < *name.count) {
    parts.push_back(fmt::format("{}-{:05}-of-{:05}{}", name.stem, parts.size() + 1, *name.count,
                                kGgufExtension));
  }
  return parts;
}

std::optional<std::string> choose_gguf(const std::vector<std::string>& files,
                                       const std::string& label, const std::string& place) {
  if (label.ends_with(kGgufExtension) && std::ranges::count(files, label) > 0)
    return gguf_parts(label).front();
  std::set<std::string> models;
  for (const std::string& file : files) {
    if (label.empty() && file.ends_with(".safetensors")) return std::nullopt;
    if (holds_model(file)) models.insert(gguf_parts(file).front());
  }
  if (models.empty() && label.empty()) return std::nullopt;
  if (models.empty()) fail("{} has no GGUF file, so leave out '{}'", place, label);
  if (models.size() == 1 && label.empty()) return *models.begin();

  const std::string wanted = label.empty() ? "q4_k_m" : ascii_lower(label);
  std::vector<std::string> found;
  std::ranges::copy_if(models, std::back_inserter(found),
                       [&](const std::string& file) { return has_label(file, wanted); });
  // Unsloth's UD-Q4_K_M is another mix of types than Q4_K_M.
  std::erase_if(found, [&](const std::string& file) { return has_label(file, "ud-" + wanted); });
  if (found.size() == 1) return found.front();
  fail("{} has {} GGUF model in {}; name one as in {}:QUANTIZATION or {}/FILE, from {}", place,
       found.empty() ? "no" : "more than one", label.empty() ? "Q4_K_M" : label, place, place,
       fmt::join(found.empty() ? std::vector(models.begin(), models.end()) : found, ", "));
}

std::optional<std::string> choose_mmproj(const std::vector<std::string>& files) {
  std::set<std::string> towers;
  std::set<std::string> tower_names;
  std::set<std::string> model_names;
  for (const std::string& file : files) {
    if (holds_model(file)) {
      model_names.insert(without_label(file));
    } else if (file.ends_with(kGgufExtension) && file.find('/') == file.npos &&
               !file.starts_with('.') && ascii_lower(file).find("mmproj") != file.npos) {
      towers.insert(file);
      tower_names.insert(without_label(file));
    }
  }
  if (towers.empty()) return std::nullopt;
  if (tower_names.size() > 1 || model_names.size() > 1) {
    log::warning(
        "{} may be another model's, so only text is served; for images, keep the model and its "
        "mmproj file in a folder of their own",
        *towers.begin());
    return std::nullopt;
  }
  for (const char* label : {"bf16", "f16", "f32"}) {
    for (const std::string& tower : towers) {
      if (has_label(tower, label)) return tower;
    }
  }
  return *towers.begin();
}

std::vector<std::string> files_under(const std::filesystem::path& folder) {
  std::vector<std::string> files;
  std::error_code ignored;
  for (std::filesystem::recursive_directory_iterator
           next(folder, std::filesystem::directory_options::skip_permission_denied, ignored),
       end;
       next != end; next.increment(ignored)) {
    if (next.depth() > 0) next.disable_recursion_pending();
    files.push_back(next->path().lexically_relative(folder));
  }
  return files;
}

}  // namespace isoline::checkpoint
