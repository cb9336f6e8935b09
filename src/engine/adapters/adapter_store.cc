#include "engine/adapters/adapter_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace isoline::engine {

AdapterPtr AdapterNames::find(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = named_.find(name);
  return found != named_.end() ? found->second : nullptr;
}

std::vector<AdapterPtr> AdapterNames::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<AdapterPtr> adapters;
  for (const auto& [name, adapter] : named_) adapters.push_back(adapter);
  return adapters;
}

void AdapterNames::put(const AdapterPtr& adapter) {
  const std::lock_guard lock(mutex_);
  named_[adapter->source.name] = adapter;
}

bool AdapterNames::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return named_.erase(name) > 0;
}

AdapterStore::AdapterStore(loading::Executor& executor, std::function<void()> on_change)
    : executor_(executor), on_change_(std::move(on_change)) {
  if (executor.options().lora.enabled) loader_ = std::thread([this] { load_wanted(); });
}

void AdapterStore::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (loader_.joinable()) loader_.join();
}

// Beyond those that fit, an adapter is packed and self-checked when it is first wanted.
void AdapterStore::add_given(AdapterNames& names) {
  const loading::LoraOptions& options = executor_.options().lora;
  for (size_t count = 0; const loading::AdapterSource& source : options.adapters) {
    if (names.find(source.name)) fail("two adapters are called '{}'", source.name);
    names.put(accept(source, names.next_id(), count++ < options.resident()));
  }
}

AdapterPtr AdapterStore::add(const loading::AdapterSource& source, AdapterId id) {
  return accept(source, id, true);
}

AdapterPtr AdapterStore::accept(const loading::AdapterSource& source, AdapterId id, bool loads) {
  try {
    checkpoint::AdapterFiles files(locate_adapter(source, executor_.options()));
    const auto [meaning, digest] = read_adapter(executor_, source, files);
    AdapterPtr adapter(new Adapter{source, id, std::move(files), digest, loads});
    if (loads) {
      keep(adapter, load_adapter(executor_, meaning, /*check=*/true));
      log::info("adapter {}: rank {}, {} modules, from {}", source.name, meaning.rank(),
                meaning.deltas.size(), source.path);
    }
    return adapter;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("the adapter '{}' is refused: {}", source.name, error.what()),
                     "lora_path");
  }
}

void AdapterStore::preload(const AdapterPtr& adapter) {
  State state = read_again(*adapter);
  if (state.failure) throw InputError(*state.failure, "lora_path");
  keep(adapter, std::move(state.weights));
}

AdapterStore::State AdapterStore::read_again(const Adapter& adapter) {
  try {
    const auto [meaning, digest] = read_adapter(executor_, adapter.source, adapter.files);
    if (digest != adapter.digest) fail("its file has changed since it was loaded");
    State state{load_adapter(executor_, meaning, !adapter.checked)};
    adapter.checked = true;
    return state;
  } catch (const std::exception& error) {
    return {.failure =
                fmt::format("the adapter '{}' is refused: {}", adapter.source.name, error.what())};
  }
}

void AdapterStore::keep(const AdapterPtr& adapter, Weights weights) {
  const std::lock_guard lock(mutex_);
  residents_.insert(std::next(residents_.begin(), static_cast<ptrdiff_t>(wanted_)),
                    {adapter->id, adapter, {std::move(weights)}});
  evict();
}

void AdapterStore::drop_unused() {
  const std::lock_guard lock(mutex_);
  evict();
}

std::map<AdapterId, AdapterStore::State> AdapterStore::want(
    const std::vector<AdapterPtr>& adapters) {
  const std::lock_guard lock(mutex_);
  std::map<AdapterId, State> states;
  for (const AdapterPtr& adapter : adapters) {
    auto resident = std::ranges::find(residents_, adapter->id, &Resident::id);
    if (resident == residents_.end())
      resident = residents_.insert(resident, {adapter->id, adapter});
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
  for (auto resident = std::next(residents_.begin(), static_cast<ptrdiff_t>(wanted_));
       resident != residents_.end();) {
    const bool is_useful = resident->state.weights && !resident->adapter.expired();
    resident = is_useful ? std::next(resident) : residents_.erase(resident);
  }
  while (residents_.size() > std::max(wanted_, executor_.options().lora.resident()))
    residents_.pop_back();
}

void AdapterStore::load_wanted() {
  const auto is_missing = [](const Resident& resident) {
    return !resident.state.weights && !resident.state.failure && !resident.adapter.expired();
  };
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || std::ranges::any_of(residents_, is_missing); });
    if (stopping_) return;
    const auto missing = std::ranges::find_if(residents_, is_missing);
    const AdapterPtr adapter = missing != residents_.end() ? missing->adapter.lock() : nullptr;
    if (!adapter) continue;
    lock.unlock();
    State state = read_again(*adapter);
    lock.lock();
    const auto resident = std::ranges::find(residents_, adapter->id, &Resident::id);
    if (resident != residents_.end()) resident->state = std::move(state);
    lock.unlock();
    on_change_();
    lock.lock();
  }
}

}  // namespace isoline::engine
