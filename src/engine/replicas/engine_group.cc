#include "engine/replicas/engine_group.h"

#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "collective/world.h"
#include "engine/events/cache_events.h"
#include "engine/scheduling/prefixes.h"
#include "loading/executor/new_weights.h"

namespace isoline::engine {
namespace {

// Why this process can have only the executor that it starts with.
const char* why_one_executor(const loading::Options& options) {
  if (!options.parallel.ignores_launcher && collective::find_launch()) return "under a launcher";
  return options.device_traits().has_static_shapes ? "on a PJRT device" : nullptr;
}

loading::Options with_possible_replicas(loading::Options options) {
  if (const char* reason = why_one_executor(options);
      reason != nullptr && options.parallel.data > 1) {
    log::info("--data-parallel-size has no effect {}; run several servers behind a router", reason);
    options.parallel.data = 1;
  }
  return options;
}

BlockStores open_stores(const loading::Options& options) {
  const loading::OffloadOptions& offload = options.offload;
  const backends::DeviceTraits traits = options.device_traits();
  if (offload.folder && !options.enable_prefix_caching) fail("--kv-cache-dir needs prefix caching");
  BlockStores stores;
  if (offload.host_bytes > 0 &&
      (traits.uses_host_memory || !traits.keeps_bits || !options.enable_prefix_caching)) {
    log::info("--kv-offloading-size has no effect: it is for the prefix cache of a CUDA device");
  } else if (offload.host_bytes > available_memory()) {
    fail("--kv-offloading-size is {}, and {} of memory is available",
         format_bytes(offload.host_bytes), format_bytes(available_memory()));
  } else if (offload.host_bytes > 0) {
    stores.push_back(make_memory_store(offload.host_bytes));
  }
  if (offload.folder) {
    stores.push_back(open_disk_store(*offload.folder, offload.folder_bytes));
    log::info("prefixes are kept in {}, up to {}", *offload.folder,
              format_bytes(offload.folder_bytes));
  }
  return stores;
}

std::vector<std::unique_ptr<EventPublisher>> open_publishers(const loading::Options& options) {
  std::vector<std::unique_ptr<EventPublisher>> publishers;
  for (size_t replica = 0; options.kv_events && replica < options.parallel.data; ++replica) {
    publishers.push_back(std::make_unique<EventPublisher>(*options.kv_events, replica));
  }
  return publishers;
}

void end_all(const std::vector<Job>& jobs, Finish::Reason reason, const std::string& message) {
  for (const Job& job : jobs) {
    if (!job.cancellation.cancelled()) job.listener(last_update(0, reason, message));
  }
}

}  // namespace

EngineGroup::EngineGroup(loading::Options options)
    : options_(with_possible_replicas(std::move(options))),
      shared_{open_stores(options_), open_publishers(options_),
              std::bind_front(&EngineGroup::fail_over, this)},
      set_(std::make_unique<ReplicaSet>(options_, shared_)),
      model_(options_, set_->executor(0).model(), set_->executor(0).plan()),
      weights_(model_),
      admission_(model_) {
  set_->engine(0).adapters().add_given(adapters_);
  install(std::move(set_));
}

EngineGroup::~EngineGroup() {
  std::unique_lock lock(mutex_);
  std::unique_ptr<ReplicaSet> set = std::move(set_);
  lock.unlock();
  set.reset();
  end_all(held_, Finish::Reason::kError, "the engine is shutting down");
}

// The old set goes without the lock, since its engines may be waiting for that.
void EngineGroup::install(std::unique_ptr<ReplicaSet> set) {
  std::unique_lock lock(mutex_);
  set_.swap(set);
  ++restarts_;
  if (set_) {
    const loading::Executor& first = set_->executor(0);
    status_.fingerprint = set_->fingerprint();
    status_.weights = first.options().model;
    status_.device = first.device();
    status_.verdict = first.verdict();
    status_.ranks = first.placement().layout.ranks();
    load_failure_.reset();
  }
  lock.unlock();
  if (!set) return;
  set.reset();
  for (const auto& publisher : shared_.publishers)
    publisher->publish(Json::array({all_blocks_cleared()}));
}

std::vector<loading::KvEventsOptions> EngineGroup::event_sources() const {
  std::vector<loading::KvEventsOptions> sources;
  for (const auto& publisher : shared_.publishers) sources.push_back(publisher->options());
  return sources;
}

EngineGroup::Status EngineGroup::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

std::vector<Load> EngineGroup::loads() const {
  const std::lock_guard lock(mutex_);
  return loads_locked();
}

std::vector<Load> EngineGroup::loads_locked() const {
  std::vector<Load> loads(replicas());
  for (size_t replica = 0; replica < loads.size(); ++replica) {
    if (set_) loads[replica] = set_->engine(replica).load();
    loads[replica].restarts = restarts_;
  }
  std::erase_if(held_, [](const Job& job) { return job.cancellation.cancelled(); });
  loads[0].waiting += held_.size();
  for (const Job& job : held_) loads[0].prompt_tokens += job.unread_prompt;
  return loads;
}

size_t EngineGroup::in_flight() const {
  size_t count = 0;
  for (const Load& load : loads()) count += load.in_flight();
  return count;
}

std::optional<std::string> EngineGroup::failure() const {
  const std::lock_guard lock(mutex_);
  return set_ ? set_->failure() : load_failure_;
}

std::optional<std::string> EngineGroup::lost_ranks() const {
  const std::lock_guard lock(mutex_);
  std::optional<std::string> cause;
  for (size_t replica = 0; set_ && replica < set_->size(); ++replica) {
    if (cause = set_->executor(replica).ranks().failure(); !cause) break;
  }
  return cause;
}

void EngineGroup::check_room(size_t requests) const {
  const std::lock_guard lock(mutex_);
  check_room_locked(requests);
}

void EngineGroup::check_room_locked(size_t requests) const {
  if (status_.pause.value_or(PauseMode::kKeep) != PauseMode::kKeep)
    throw Paused(status_.sleep_level ? "the engine is asleep" : "the engine is paused");
  if (load_failure_) throw Paused(*load_failure_);
  size_t in_flight = 0;
  size_t prompt_tokens = 0;
  for (const Load& load : loads_locked()) {
    in_flight += load.in_flight();
    prompt_tokens += load.prompt_tokens;
  }
  admission_.check_room(requests, in_flight, prompt_tokens);
}

void EngineGroup::submit(Request request, Listener listener, const Cancellation& cancellation) {
  std::vector<std::pair<Request, Listener>> requests;
  requests.emplace_back(std::move(request), std::move(listener));
  submit_all(std::move(requests), cancellation);
}

void EngineGroup::submit_all(std::vector<std::pair<Request, Listener>> requests,
                             const Cancellation& cancellation, std::optional<size_t> replica) {
  for (const auto& [request, listener] : requests) admission_.validate(request);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const PrefixStore> store = set_ ? set_->prefix_store() : nullptr;
  lock.unlock();

  std::vector<Job> jobs;
  const Sequence* previous = nullptr;
  for (auto& [request, listener] : requests) {
    throw_if_cancelled();
    Sequence& sequence = jobs.emplace_back(admission_.make_job(std::move(request),
                                                               std::move(listener), cancellation))
                             .work->sequence();
    if (previous != nullptr && previous->tokens == sequence.tokens) {
      sequence.prefixes = previous->prefixes;
      sequence.offloaded = previous->offloaded;
    } else if (store || replicas() > 1) {
      digest_before(sequence,
                    sequence.first_output / backends::kBlockTokens);  // Not under the lock.
      if (store) sequence.offloaded = store->find(sequence);
    }
    previous = &sequence;
  }

  lock.lock();
  check_room_locked(jobs.size());
  ++requests_;
  for (const Job& job : jobs) job.work->sequence().request = requests_;
  if (status_.pause || is_updating_ || !set_) {
    std::ranges::move(jobs, std::back_inserter(held_));
  } else {
    set_->place(std::move(jobs), replica);
  }
}

// A job that fails on every replica is taken to be the cause.
void EngineGroup::fail_over(std::vector<Job>& jobs) {
  const std::lock_guard lock(mutex_);
  if (!set_ || set_->failure()) return;
  const auto movable = std::ranges::stable_partition(
      jobs, [&](const Job& job) { return job.failed_steps >= replicas(); });
  std::vector<Job> moving(std::move_iterator(movable.begin()), std::move_iterator(movable.end()));
  jobs.erase(movable.begin(), movable.end());
  if (!moving.empty()) log::warning("{} sequences go on with another replica", moving.size());
  if (status_.pause.value_or(PauseMode::kWait) == PauseMode::kWait)
    return set_->place(std::move(moving));
  std::ranges::move(moving, std::back_inserter(held_));
}

void EngineGroup::add_adapter(const loading::AdapterSource& source, bool replace) {
  const std::lock_guard control(control_);
  if (!set_) reject("an adapter cannot be loaded while the engine is asleep");
  if (adapters_.find(source.name) != nullptr && !replace) {
    throw InputError(
        fmt::format("the adapter '{}' has already been loaded; set load_inplace to replace it",
                    source.name),
        "lora_name");
  }
  if (adapters_.find(source.name) == nullptr && adapters_.list().size() >= kMaxAdapters)
    reject("there are {} adapters already, which is the limit", kMaxAdapters);
  std::vector<AdapterStore*> stores;
  for (size_t replica = 0; replica < set_->size(); ++replica) {
    if (set_->failure() || !set_->engine(replica).failure())
      stores.push_back(&set_->engine(replica).adapters());
  }
  const AdapterPtr adapter = stores.at(0)->add(source, adapters_.next_id());
  for (AdapterStore* other : std::span(stores).subspan(1)) other->preload(adapter);
  adapters_.put(adapter);
  for (AdapterStore* store : stores) store->drop_unused();
}

bool EngineGroup::remove_adapter(const std::string& name) {
  const bool found = adapters_.remove(name);
  const std::lock_guard lock(mutex_);
  for (size_t replica = 0; set_ && replica < set_->size(); ++replica)
    set_->engine(replica).adapters().drop_unused();
  return found;
}

void EngineGroup::reset_prefix_cache(bool offloaded_too) {
  for (const auto& store : shared_.stores) {
    if (offloaded_too) store->clear();
  }
  const std::lock_guard lock(mutex_);
  for (size_t replica = 0; set_ && replica < set_->size(); ++replica)
    set_->engine(replica).reset_prefix_cache();
}

void EngineGroup::pause(PauseMode mode) {
  const std::lock_guard control(control_);
  pause_engines(mode);
}

void EngineGroup::pause_engines(PauseMode mode) {
  std::unique_lock lock(mutex_);
  status_.pause = mode;
  lock.unlock();
  if (mode == PauseMode::kWait) await_idle();
  std::vector<Job> jobs;
  for (size_t replica = 0; set_ && replica < set_->size(); ++replica) {
    std::ranges::move(set_->engine(replica).take_back(), std::back_inserter(jobs));
  }
  lock.lock();
  std::ranges::move(std::exchange(held_, {}), std::back_inserter(jobs));
  if (mode != PauseMode::kAbort) jobs.swap(held_);
  lock.unlock();
  end_all(jobs, Finish::Reason::kAbort, "the engine has been paused");
}

void EngineGroup::await_idle() const {
  const auto is_busy = [&] {
    const std::lock_guard lock(mutex_);
    size_t in_flight = 0;
    for (const Load& load : loads_locked()) in_flight += load.in_flight();
    return in_flight > held_.size();
  };
  while (is_busy()) {
    throw_if_cancelled();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void EngineGroup::resume() {
  const std::lock_guard control(control_);
  const std::lock_guard lock(mutex_);
  if (!set_) reject("the engine is asleep; wake it up first");
  status_.pause.reset();
  status_.sleep_level.reset();
  release_held();
}

void EngineGroup::release_held() {
  if (set_ && !status_.pause) set_->place(std::exchange(held_, {}));
}

void EngineGroup::check_can_reload() const {
  if (const char* reason = why_one_executor(options_))
    reject("weights cannot be unloaded {}", reason);
}

void EngineGroup::sleep(int level, PauseMode mode) {
  if (level > 0 && !options_.enable_sleep_mode) reject("sleeping needs --enable-sleep-mode");
  if (level > 0) check_can_reload();
  const std::lock_guard control(control_);
  pause_engines(mode);
  if (level > 0) install(nullptr);
  const std::lock_guard lock(mutex_);
  status_.sleep_level = std::max(level, status_.sleep_level.value_or(0));
}

// The files have stayed open, so they may have been deleted or replaced, but not written to.
void EngineGroup::reload() {
  auto set = std::make_unique<ReplicaSet>(weights_, shared_);
  if (set->fingerprint() != status().fingerprint) fail("their files have been written to");
  install(std::move(set));
}

void EngineGroup::wake_up() {
  const std::lock_guard control(control_);
  try {
    if (!set_) reload();
  } catch (const Error& error) {
    reject("the weights of {} cannot be loaded again: {}; update them instead",
           weights_.options().model, error.what());
  }
  const std::lock_guard lock(mutex_);
  if (std::exchange(status_.sleep_level, std::nullopt)) status_.pause.reset();
  release_held();
}

void EngineGroup::update_weights(const std::string& folder) {
  check_can_reload();
  const std::lock_guard control(control_);
  const bool was_loaded = set_ != nullptr;
  const auto set_updating = [&](bool is_updating) {
    const std::lock_guard lock(mutex_);
    if (is_updating_ = is_updating; !is_updating) release_held();
  };
  try {
    const loading::ServedModel next = loading::open_new_weights(model_, folder);
    set_updating(true);
    await_idle();
    if (set_ && !set_->has_room_for_another()) install(nullptr);
    install(std::make_unique<ReplicaSet>(next, shared_));
    weights_ = next;
    for (const AdapterPtr& adapter : adapters_.list()) adapter->checked = false;
  } catch (const std::exception& error) {
    if (was_loaded && !set_) restore();
    set_updating(false);
    reject("the weights in {} are refused: {}", folder, error.what());
  }
  set_updating(false);
}

void EngineGroup::restore() {
  try {
    reload();
  } catch (const std::exception& error) {
    const std::string cause =
        fmt::format("the old weights could not be loaded again: {}", error.what());
    log::error("{}", cause);
    std::unique_lock lock(mutex_);
    load_failure_ = cause;
    std::vector<Job> jobs = std::exchange(held_, {});
    lock.unlock();
    end_all(jobs, Finish::Reason::kError, cause);
  }
}

}  // namespace isoline::engine
