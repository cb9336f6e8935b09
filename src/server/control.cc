// The routes of VLLM_SERVER_DEV_MODE, by which a training loop drives the server.

#include <fmt/format.h>

#include "server/routes.h"

namespace isoline::server {
namespace {

std::vector<std::string> query_values(const api::Call& call, std::string_view name) {
  std::vector<std::string> values;
  for (const std::string_view pair : split(call.query, "&")) {
    const size_t equals = std::min(pair.find('='), pair.size() - 1);
    if (pair.substr(0, equals) == name) values.push_back(percent_decode(pair.substr(equals + 1)));
  }
  return values;
}

// The place among `choices` of the last value that the query gives.
size_t query_choice(const api::Call& call, const char* name,
                    std::initializer_list<std::string_view> choices, size_t usual) {
  const std::vector<std::string> values = query_values(call, name);
  if (values.empty()) return usual;
  const auto* found = std::ranges::find(choices, ascii_lower(values.back()));
  if (found == choices.end())
    throw InputError(fmt::format("'{}' must be one of {}", name, fmt::join(choices, ", ")), name);
  return found - choices.begin();
}

bool query_switch(const api::Call& call, const char* name, bool usual) {
  return query_choice(call, name, {"false", "true", "0", "1"}, usual ? 1 : 0) % 2 == 1;
}

engine::PauseMode pause_mode(const api::Call& call) {
  return static_cast<engine::PauseMode>(query_choice(call, "mode", {"abort", "wait", "keep"}, 0));
}

void update_from(const api::Call& call, const std::string& folder, const char* field) {
  constexpr size_t kMaxPathBytes = 4096;
  if (folder.size() > kMaxPathBytes || folder.find('\0') != folder.npos)
    call.body.reject(field,
                     fmt::format("must be up to {} bytes long, without a NUL", kMaxPathBytes));
  call.service.engine.update_weights(folder);
}

}  // namespace

void reset_prefix_cache(const api::Call& call) {
  call.service.engine.reset_prefix_cache(query_switch(call, "reset_external", false));
  call.answer({{"success", true}});
}

void pause_engine(const api::Call& call) {
  const bool clears = query_switch(call, "clear_cache", true);
  call.service.engine.pause(pause_mode(call));
  if (clears) call.service.engine.reset_prefix_cache();
  call.answer({{"status", "paused"}});
}

void resume_engine(const api::Call& call) {
  call.service.engine.resume();
  call.answer({{"status", "resumed"}});
}

void report_paused(const api::Call& call) {
  call.answer({{"is_paused", call.service.engine.status().pause.has_value()}});
}

void put_to_sleep(const api::Call& call) {
  const auto level = static_cast<int>(query_choice(call, "level", {"0", "1", "2"}, 1));
  call.service.engine.sleep(level, pause_mode(call));
  call.answer({{"status", "sleeping"}, {"level", level}});
}

// A trainer wakes the weights, updates them, and then wakes the cache. The first of those has
// nothing to do, since an update loads the weights anew.
void wake_engine(const api::Call& call) {
  const std::vector<std::string> tags = query_values(call, "tags");
  for (const std::string& tag : tags) {
    if (tag != "weights" && tag != "kv_cache" && tag != "scheduling")
      throw InputError("'tags' must be one of weights, kv_cache, scheduling", "tags");
  }
  if (tags.empty() || std::ranges::count(tags, "weights") < std::ssize(tags))
    call.service.engine.wake_up();
  call.answer({{"status", call.service.engine.status().sleep_level ? "sleeping" : "awake"},
               {"tags", tags.empty() ? Json() : Json(tags)}});
}

void report_sleeping(const api::Call& call) {
  call.answer({{"is_sleeping", call.service.engine.status().sleep_level.has_value()}});
}

void report_world_size(const api::Call& call) {
  const engine::EngineGroup& engine = call.service.engine;
  call.answer(
      {{"world_size",
        engine.status().ranks * (query_switch(call, "include_dp", true) ? engine.replicas() : 1)}});
}

void update_weights(const api::Call& call) {
  if (call.body.has("update_info"))
    call.body.reject("update_info",
                     "is not supported; save the weights, and name their folder in 'weight_dir'");
  update_from(call, call.body.require<std::string>("weight_dir"), "weight_dir");
  call.answer({{"status", "ok"}});
}

void call_workers(const api::Call& call) {
  if (call.body.require<std::string>("method") != "reload_weights")
    call.body.reject("method", "must be reload_weights, since no Python is run");
  if (!call.body.list<std::string>("args").empty())
    call.body.reject("args", "is not supported; use 'kwargs'");
  const JsonFields arguments = call.body.get("kwargs", JsonFields(Json::object(), ""));
  arguments.allow_only({"weights_path"});
  const engine::EngineGroup::Status status = call.service.engine.status();
  update_from(call, arguments.get("weights_path", status.weights), "kwargs");
  call.answer({{"results", Json::array_t(status.ranks)}});
}

}  // namespace isoline::server
