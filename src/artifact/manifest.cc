#include "artifact/manifest.h"

#include "artifact/checksum.h"
#include "artifact/damage.h"
#include "artifact/type_names.h"
#include "base/json.h"
#include "base/version.h"
#include "checkpoint/file_names.h"

namespace isoline::artifact {
namespace {

// The manifest ends in the checksum of all that comes before the digits.
constexpr size_t kDigits = 16;
constexpr std::string_view kEnding = "\"\n}\n";

std::string sealed(std::string text) {
  text.resize(text.size() - std::min(text.size(), kDigits + kEnding.size()));
  return text + checksum_of(text) + std::string(kEnding);
}

Manifest parse(const JsonFields& fields) {
  Manifest manifest;
  manifest.release = fields.require<std::string>("release");
  const auto origin = fields.require<JsonFields>("origin");
  manifest.origin.weights = origin.require<std::string>("weights");
  manifest.origin.quantization = origin.require<std::string>("quantization");
  manifest.origin.dtype = read_spelled(origin, "dtype", kFloatTypes);
  manifest.origin.rounded = origin.require<bool>("rounded");
  manifest.origin.pooling = origin.require<bool>("pooling");

  const auto defaults = fields.require<JsonFields>("defaults");
  for (const std::string& flag : defaults.keys()) {
    manifest.defaults[flag] = defaults.require<std::string>(flag);
  }
  manifest.adapters = fields.list<std::string>("adapters");
  for (const JsonFields& file : fields.list<JsonFields>("files")) {
    const auto name = file.require<std::string>("name");
    if (!checkpoint::belongs_to_compiled_model(name)) file.reject("name", "is not one of ours");
    FileRecord& record = manifest.files[name];
    record.bytes = file.require<size_t>("bytes");
    record.checksum = file.require<std::string>("checksum");
  }
  if (const auto stored = fields.get<JsonFields>("results")) {
    manifest.results = Results{};
    manifest.results->fingerprint = stored->require<std::string>("fingerprint");
    manifest.results->logits = stored->require<std::string>("logits");
    manifest.results->perplexity = stored->require<double>("perplexity");
  }
  return manifest;
}

}  // namespace

std::optional<Manifest> Manifest::read(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / checkpoint::kManifestFile;
  if (!exists(path)) return std::nullopt;
  const std::string text = read_text_file(path);
  try {
    const JsonFields fields = JsonFields::parse(text, "it");
    const auto format = fields.require<size_t>("format");
    if (format > kFirstReleases.size()) {
      fail("{} has format {}, which needs isoline {} or later; this is {}", path.string(), format,
           fields.require<std::string>("needs_release"), version());
    }
    if (sealed(text) != text) throw Damage(path, "it does not match its checksum");
    Manifest manifest = parse(fields);
    manifest.format = std::max<size_t>(format, 1);
    return manifest;
  } catch (const InputError& error) {
    throw Damage(path, error.what());
  }
}

std::string Manifest::text() const {
  Json json = {{"format", format},
               {"needs_release", needs_release()},
               {"release", release},
               {"origin",
                {{"weights", origin.weights},
                 {"quantization", origin.quantization},
                 {"dtype", spell(origin.dtype, kFloatTypes)},
                 {"rounded", origin.rounded},
                 {"pooling", origin.pooling}}},
               {"defaults", defaults},
               {"adapters", adapters}};
  for (const auto& [name, record] : files) {
    json["files"].push_back(
        {{"name", name}, {"bytes", record.bytes}, {"checksum", record.checksum}});
  }
  if (results) {
    json["results"] = {{"fingerprint", results->fingerprint},
                       {"logits", results->logits},
                       {"perplexity", results->perplexity}};
  }
  json["checksum"] = std::string(kDigits, '0');
  return sealed(to_text(json, 2) + '\n');
}

std::string adapter_folder(size_t index) { return fmt::format("adapters/{}", index); }

}  // namespace isoline::artifact
