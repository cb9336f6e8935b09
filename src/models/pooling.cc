#include "models/pooling.h"

#include <algorithm>

#include "base/json.h"

namespace isoline::models {
namespace {

Pooling::Over read_mode(const JsonFields& config) {
  std::vector<std::string> modes = config.list<std::string>("pooling_mode");
  for (const std::string& key : config.keys()) {
    if (key.starts_with("pooling_mode_") && config.get(key, false)) modes.push_back(key);
  }
  if (!config.get("include_prompt", true)) config.reject("include_prompt", "must be true");
  if (modes.size() == 1 && modes[0].ends_with("lasttoken")) return Pooling::Over::kLast;
  if (modes.size() == 1 && (modes[0] == "mean" || modes[0] == "pooling_mode_mean_tokens")) {
    return Pooling::Over::kMean;
  }
  config.reject("pooling_mode", "must be either the last token or the mean");
}

}  // namespace

std::optional<Pooling> read_pooling(const JsonFields& config, const Files& files) {
  const std::string name = "modules.json";
  if (!files.has(name)) {
    const auto is_headless = [](const std::string& type) { return type.ends_with("Model"); };
    const bool headless =
        std::ranges::any_of(config.list<std::string>("architectures"), is_headless);
    return headless ? std::optional(Pooling{}) : std::nullopt;
  }
  Json list = parse_json(files.read_text(name), files.path_of(name));
  const JsonFields file(Json{{"modules", std::move(list)}}, files.path_of(name));
  Pooling pooling{.normalize = false};
  for (const JsonFields& module : file.list<JsonFields>("modules")) {
    const auto type = module.require<std::string>("type");
    if (type.ends_with(".Pooling")) {
      const std::filesystem::path folder = module.require<std::string>("path");
      pooling.over = read_mode(files.read_json(folder / "config.json"));
    } else if (type.ends_with(".Normalize")) {
      pooling.normalize = true;
    } else if (!type.ends_with(".Transformer")) {
      module.reject("type", "is '" + type + "', which is not supported");
    }
  }
  return pooling;
}

}  // namespace isoline::models
