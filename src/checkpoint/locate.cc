#include "checkpoint/locate.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/file_names.h"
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

// A GGUF file among `files`, if there are no safetensors beside it.
std::optional<std::string> lone_gguf(const std::vector<std::string>& files) {
  std::optional<std::string> found;
  for (const std::string& file : files) {
    if (file.ends_with(".safetensors")) return std::nullopt;
    if (file.ends_with(".gguf")) found = file;
  }
  return found;
}

void check_not_gguf(const fs::path& model) {
  std::vector<std::string> files{model};
  if (fs::is_directory(model)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(model)) {
      files.push_back(entry.path());
    }
  } else if (fs::is_regular_file(model) && fs::file_size(model) >= 4) {
    std::string magic(4, '\0');
    File(model).read(0, std::as_writable_bytes(std::span(magic)));
    if (magic == "GGUF") refuse_gguf(model);
  }
  if (const auto gguf = lone_gguf(files)) refuse_gguf(*gguf);
}

void download_compiled(const hub::Client& client, const hub::Cache& cache,
                       const hub::Listing& listing, const Wanted& wanted) {
  for (const std::string& file : listing.files) {
    if (belongs_to_compiled_model(file) && !holds_packed_weights(file)) {
      cache.fetch(client, listing.commit, file);
    }
  }
  if (wanted.contents == Contents::kHeaders) return;
  wanted.weights_if(cache.snapshot(listing.commit));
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
                const Wanted& wanted) {
  const std::string& commit = listing.commit;
  Folder folder{cache.snapshot(commit)};
  const auto fetch_if_listed = [&](const std::string& file,
                                   Contents contents = Contents::kWeights) {
    if (std::ranges::count(listing.files, file) == 0) return false;
    if (contents == Contents::kHeaders && !fs::exists(folder.path / file)) {
      folder.remote_files[folder.path / file] = {
          client.describe(commit, file).size,
          std::bind_front(&hub::Client::read, client, commit, file)};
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
  for (const char* file : kSettingsFiles) fetch_if_listed(file);
  for (const char* file : kTokenizerFiles) fetch_if_listed(file);
  if (fetch_if_listed(kManifestFile) && wanted.weights_if) {
    download_compiled(client, cache, listing, wanted);
    return folder;
  }
  if (!wanted.weights_if) return folder;

  if (const auto gguf = lone_gguf(listing.files)) refuse_gguf(*gguf);
  wanted.weights_if(folder.path);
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
  if (wanted.weights_if) check_not_gguf(model);
  if (fs::is_directory(model)) return {model};
  if (fs::exists(model))
    fail("{} is a file; give the folder that holds {}", model,
         wanted.adapter ? kAdapterConfigFile : "config.json");
  if (!is_hub_name(model)) fail("{} is not a folder, nor a hub name such as org/model", model);
  if (!is_revision(wanted.revision)) fail("'{}' is not a branch, tag or commit", wanted.revision);

  const hub::Settings settings = hub::Settings::from_environment();
  const fs::path root = wanted.cache.value_or(settings.cache);
  const hub::Cache cache(root, model);
  const std::optional<std::string> cached = cache.recall(wanted.revision);
  if (settings.offline) {
    if (cached) return {cache.snapshot(*cached)};
    fail("{} is not a folder and not in the cache at {}, and HF_HUB_OFFLINE forbids downloading it",
         model, root.string());
  }

  const hub::Client client(settings, model);
  hub::Listing listing;
  try {
    listing = list(client, cache, wanted.revision);
  } catch (const Error& error) {
    if (!cached) fail("{} is not a folder, and {}", model, error.what());
    log::warning("{}; using the cached copy", error.what());
    return {cache.snapshot(*cached)};
  }
  Folder folder = download(client, cache, listing, wanted);
  cache.remember(wanted.revision, listing.commit);
  return folder;
}

}  // namespace isoline::checkpoint
