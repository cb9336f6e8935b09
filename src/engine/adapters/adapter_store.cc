#include "engine/adapters/adapter_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace isoline::engine {

AdapterStore::AdapterStore(loading::Executor& executor, std::function<void()> on_change)
    : executor_(executor), on_change_(std::move(on_change)) {
  const loading::LoraOptions& options = executor.options().lora;
  // Beyond those that fit, an adapter is packed and self-checked when it is first wanted.
  for (const loading::AdapterSource& source : options.adapters) {
    if (named_.contains(source.name)) fail("two adapters are called '{}'", source.name);
    Weights weights;
    const AdapterPtr adapter = named_[source.name] =
        accept(source, residents_.size() < options.resident(), weights);
    if (weights) residents_.push_back({adapter, {std::move(weights)}});
  }
  if (options.enabled) loader_ = std::thread([this] { load_wanted(); });
}

void AdapterStore::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (loader_.joinable()) loader_.join();
}

AdapterPtr AdapterStore::accept(const loading::AdapterSource& source, bool loads,
                                Weights& weights) {
  try {
    checkpoint::AdapterFiles files(locate_adapter(source, executor_.options()));
    const auto [meaning, digest] = read_adapter(executor_, source, files);
    if (loads) {
      weights = load_adapter(executor_, meaning, /*check=*/true);
      log::info("adapter {}: rank {}, {} modules, from {}", source.name, meaning.rank(),
                meaning.deltas.size(), source.path);
    }
    return AdapterPtr(new Adapter{source, next_id_++, std::move(files), digest, loads});
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("the adapter '{}' is refused: {}", source.name, error.what()),
                     "lora_path");
  }
}

void AdapterStore::add(const loading::AdapterSource& source, bool replace) {
  const std::lock_guard turn(adding_);
  if (find(source.name) != nullptr && !replace) {
    throw InputError(
        fmt::format("the adapter '{}' has already been loaded; set load_inplace to replace it",
                    source.name),
        "lora_name");
  }
  if (find(source.name) == nullptr && list().size() >= kMaxAdapters)
    reject("there are {} adapters already, which is the limit", kMaxAdapters);
  Weights weights;
  const AdapterPtr adapter = accept(source, true, weights);
  const std::lock_guard lock(mutex_);
  named_[source.name] = adapter;
  residents_.insert(std::next(residents_.begin(), static_cast<ptrdiff_t>(wanted_)),
                    {adapter, {std::move(weights)}});
  evict();
}

bool AdapterStore::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const bool found = named_.erase(name) > 0;
  evict();
  return found;
}

AdapterPtr AdapterStore::find(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = named_.find(name);
  return found != named_.end() ? found->second : nullptr;
}

std::vector<AdapterPtr> AdapterStore::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<AdapterPtr> adapters;
  for (const auto& [name, adapter] : named_) adapters.push_back(adapter);
  return adapters;
}

std::map<AdapterId, AdapterStore::State> AdapterStore::want(
    const std::vector<AdapterPtr>& adapters) {
  const std::lock_guard lock(mutex_);
  std::map<AdapterId, State> states;
  for (const AdapterPtr& adapter : adapters) {
    auto resident = std::ranges::find(residents_, adapter, &Resident::adapter);
    if (resident == residents_.end()) resident = residents_.insert(resident, {adapter});
    residents_.splice(residents_.begin(), residents_, resident);
    states[adapter->id] = resident->state;
    resident->state.failure.reset();  // Later requests get another try.
    if (!resident->state.weights && !states[adapter->id].failure) wake_.notify_one();
  }
  wanted_ = adapters.size();
  evict();
  return states;
}

void AdapterStore::evict() {
  // Those that have lost their names and their requests can never be wanted again.
  for (auto resident = std::next(residents_.begin(), static_cast<ptrdiff_t>(wanted_));
       resident != residents_.end();) {
    const bool is_useful = resident->state.weights && resident->adapter.use_count() > 1;
    resident = is_useful ? std::next(resident) : residents_.erase(resident);
  }
  while (residents_.size() > std::max(wanted_, executor_.options().lora.resident()))
    residents_.pop_back();
}

void AdapterStore::load_wanted() {
  const auto is_missing = [](const Resident& resident) {
    return !resident.state.weights && !resident.state.failure;
  };
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || std::ranges::any_of(residents_, is_missing); });
    if (stopping_) return;
    const AdapterPtr adapter = std::ranges::find_if(residents_, is_missing)->adapter;
    lock.unlock();
    State state;
    try {
      const auto [meaning, digest] = read_adapter(executor_, adapter->source, adapter->files);
      if (digest != adapter->digest) fail("its file has changed since it was loaded");
      state.weights = load_adapter(executor_, meaning, !adapter->checked);
      adapter->checked = true;
    } catch (const std::exception& error) {
      state.failure =
          fmt::format("the adapter '{}' is refused: {}", adapter->source.name, error.what());
    }
    lock.lock();
    const auto resident = std::ranges::find(residents_, adapter, &Resident::adapter);
    if (resident != residents_.end()) resident->state = std::move(state);
    lock.unlock();
    on_change_();
    lock.lock();
  }
}

}  // namespace isoline::engine
