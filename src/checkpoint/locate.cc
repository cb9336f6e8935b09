#include "checkpoint/locate.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/file_names.h"
#include "checkpoint/gguf_files.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {
namespace {

namespace fs = std::filesystem;

bool is_hub_name(std::string_view name) {
  const auto allowed = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '_' || c == '.' ||
           c == '/';
  };
  return !name.empty() && std::ranges::all_of(name, allowed) &&
         std::ranges::count(name, '/') <= 1 && name.front() != '/' && name.front() != '.' &&
         name.back() != '/' && name.find("..") == std::string_view::npos;
}

// A folder or a repository, and which of its GGUF files is meant.
struct ModelName {
  ModelName(const std::string& model, const Wanted& wanted) : place(model) {
    if (wanted.adapter || fs::exists(model)) return;
    size_t cut = model.rfind(':');
    if (model.ends_with(".gguf") && cut == model.npos) cut = model.find('/', model.find('/') + 1);
    if (cut == model.npos) return;
    const std::string start = model.substr(0, cut);
    if (fs::is_directory(start) ? model[cut] != ':' : !is_hub_name(start)) return;
    place = start;
    label = model.substr(cut + 1);
  }

  std::string place;
  std::string label;
};

Folder with_gguf(const fs::path& path, const fs::path& file, const Wanted& wanted) {
  Folder folder{.path = path, .gguf = file};
  if (const auto tower = wanted.mmproj ? choose_mmproj(files_under(path)) : std::nullopt)
    folder.mmproj = path / *tower;
  return folder;
}

Folder on_disk(const fs::path& path, const ModelName& name, const Wanted& wanted) {
  Folder folder{path};
  const bool is_other = wanted.adapter || fs::exists(path / kManifestFile) ||
                        (!wanted.weights_if && fs::exists(path / "config.json"));
  if (is_other && name.label.empty()) return folder;
  const auto file = choose_gguf(files_under(path), name.label, name.place);
  return file ? with_gguf(path, path / *file, wanted) : folder;
}

// A GGUF model that is alone in the cache need not be the one that the name means on the hub.
Folder from_cache(const hub::Cache& cache, const std::string& commit, const ModelName& name,
                  const Wanted& wanted) {
  Folder folder = on_disk(cache.snapshot(commit), name, wanted);
  const std::vector<std::string> listed = cache.recall_files(commit);
  if (!folder.gguf || listed.empty()) return folder;
  const std::optional<std::string> meant = choose_gguf(listed, name.label, name.place);
  if (meant && folder.path / *meant == *folder.gguf) return folder;
  fail("{0} means {1}, and the cache lacks that; to serve what it has, name {0}/{2}", name.place,
       meant.value_or("its safetensors"), folder.gguf->lexically_relative(folder.path).string());
}

HeaderSource on_hub(const hub::Client& client, const std::string& commit, const std::string& file) {
  return {client.describe(commit, file).size,
          std::bind_front(&hub::Client::read, client, commit, file)};
}

Folder download_gguf(const hub::Client& client, const hub::Cache& cache,
                     const hub::Listing& listing, const std::string& first, const Wanted& wanted) {
  const std::string& commit = listing.commit;
  Folder folder{cache.snapshot(commit)};
  folder.gguf = folder.path / first;
  std::vector<std::string> parts = gguf_parts(first);
  if (const auto tower = wanted.mmproj ? choose_mmproj(listing.files) : std::nullopt)
    folder.mmproj = folder.path / parts.emplace_back(*tower);
  for (const std::string& part : parts) {
    if (!fs::exists(folder.path / part))
      folder.remote_files[folder.path / part] = on_hub(client, commit, part);
  }
  if (folder.remote_files.empty() || !wanted.weights_if || wanted.contents == Contents::kHeaders)
    return folder;
  wanted.weights_if(folder);
  cache.remember_files(listing);
  for (const std::string& part : parts) cache.fetch(client, commit, part);
  folder.remote_files.clear();
  return folder;
}

void download_compiled(const hub::Client& client, const hub::Cache& cache,
                       const hub::Listing& listing, const Wanted& wanted) {
  for (const std::string& file : listing.files) {
    if (belongs_to_compiled_model(file) && !holds_packed_weights(file)) {
      cache.fetch(client, listing.commit, file);
    }
  }
  if (wanted.contents == Contents::kHeaders) return;
  wanted.weights_if({cache.snapshot(listing.commit)});
  for (const std::string& file : listing.files) {
    if (holds_packed_weights(file)) cache.fetch(client, listing.commit, file);
  }
}

bool is_revision(const std::string& text) {
  return !text.empty() && !text.starts_with('/') && text.find("..") == std::string::npos;
}

// Nobody is kept waiting who has a copy, or who mistyped a folder and has no network.
hub::Listing list(const hub::Client& client, const hub::Cache& cache, const std::string& revision) {
  const auto ask = [&] { return client.list(revision); };
  return cache.recall(revision) ? ask() : hub::with_retries<hub::Busy>(ask);
}

Folder download(const hub::Client& client, const hub::Cache& cache, const hub::Listing& listing,
                const ModelName& name, const Wanted& wanted) {
  const std::string& commit = listing.commit;
  Folder folder{cache.snapshot(commit)};
  const auto fetch_if_listed = [&](const std::string& file,
                                   Contents contents = Contents::kWeights) {
    if (std::ranges::count(listing.files, file) == 0) return false;
    if (contents == Contents::kHeaders && !fs::exists(folder.path / file)) {
      folder.remote_files[folder.path / file] = on_hub(client, commit, file);
    } else {
      cache.fetch(client, commit, file);
    }
    return true;
  };
  fs::create_directories(folder.path);
  if (wanted.adapter) {
    if (fetch_if_listed(kAdapterConfigFile) && !fetch_if_listed(kAdapterWeightFile))
      fetch_if_listed(kAdapterPickleFile);
    return folder;
  }
  if (wanted.weights_if || !name.label.empty() ||
      std::ranges::count(listing.files, "config.json") == 0) {
    if (const auto first = choose_gguf(listing.files, name.label, name.place))
      return download_gguf(client, cache, listing, *first, wanted);
  }
  // So that an adapter that is given as a model can be explained.
  if (std::ranges::count(listing.files, "config.json") == 0) fetch_if_listed(kAdapterConfigFile);
  for (const char* file : kSettingsFiles) fetch_if_listed(file);
  for (const char* file : kTokenizerFiles) fetch_if_listed(file);
  if (fetch_if_listed(kManifestFile) && wanted.weights_if) {
    download_compiled(client, cache, listing, wanted);
    return folder;
  }
  if (!wanted.weights_if) return folder;

  wanted.weights_if(folder);
  fetch_if_listed("neuron_config.json");  // So that a lack of weights can be explained.
  const bool has_single = fetch_if_listed(kSingleWeightFile, wanted.contents);
  if (!fetch_if_listed(kWeightIndexFile)) return folder;
  const std::vector<std::string> shards = shards_listed_in(folder.path / kWeightIndexFile);
  if (has_single && single_file_replaces(shards)) return folder;
  for (const std::string& shard : shards) fetch_if_listed(shard, wanted.contents);
  return folder;
}

}  // namespace

std::optional<fs::path> find_compiled(const std::string& model, const Wanted& wanted) {
  const auto if_compiled = [](const fs::path& folder) {
    return fs::exists(folder / kManifestFile) ? std::optional(folder) : std::nullopt;
  };
  if (fs::exists(model)) return if_compiled(model);
  if (!is_hub_name(model) || !is_revision(wanted.revision)) return std::nullopt;
  const hub::Settings settings = hub::Settings::from_environment();
  const hub::Cache cache(wanted.cache.value_or(settings.cache), model);
  const auto if_cached = [&] {
    const std::optional<std::string> commit = cache.recall(wanted.revision);
    return commit ? if_compiled(cache.snapshot(*commit)) : std::nullopt;
  };
  if (settings.offline) return if_cached();

  const hub::Client client(settings, model);
  hub::Listing listing;
  try {
    listing = list(client, cache, wanted.revision);
  } catch (const Error&) {
    return if_cached();  // `locate` will say what is wrong.
  }
  if (std::ranges::count(listing.files, kManifestFile) == 0) return std::nullopt;
  fs::create_directories(cache.snapshot(listing.commit));
  cache.fetch(client, listing.commit, kManifestFile);
  return cache.snapshot(listing.commit);
}

Folder locate(const std::string& model, const Wanted& wanted) {
  const ModelName name(model, wanted);
  const std::string& place = name.place;
  if (fs::is_directory(place)) return on_disk(place, name, wanted);
  if (!wanted.adapter && is_gguf_file(place))
    return with_gguf(fs::absolute(place).parent_path(), place, wanted);
  if (place.ends_with(".gguf") && !fs::exists(place)) fail("there is no file {}", place);
  if (fs::exists(place))
    fail("{} is a file; give the folder that holds {}", place,
         wanted.adapter ? kAdapterConfigFile : "config.json");
  if (!is_hub_name(place)) fail("{} is not a folder, nor a hub name such as org/model", place);
  if (!is_revision(wanted.revision)) fail("'{}' is not a branch, tag or commit", wanted.revision);

  const hub::Settings settings = hub::Settings::from_environment();
  const fs::path root = wanted.cache.value_or(settings.cache);
  const hub::Cache cache(root, place);
  const std::optional<std::string> cached = cache.recall(wanted.revision);
  if (settings.offline) {
    if (cached) return from_cache(cache, *cached, name, wanted);
    fail("{} is not a folder and not in the cache at {}, and HF_HUB_OFFLINE forbids downloading it",
         place, root.string());
  }

  const hub::Client client(settings, place);
  hub::Listing listing;
  try {
    listing = list(client, cache, wanted.revision);
  } catch (const Error& error) {
    if (!cached) fail("{} is not a folder, and {}", place, error.what());
    log::warning("{}; using the cached copy", error.what());
    return from_cache(cache, *cached, name, wanted);
  }
  Folder folder = download(client, cache, listing, name, wanted);
  cache.remember(wanted.revision, listing.commit);
  return folder;
}

}  // namespace isoline::checkpoint
