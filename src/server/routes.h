#pragma once

#include <span>
#include <string_view>

#include "api/call.h"

namespace isoline::server {

struct Route {
  enum class Access : uint8_t { kOpen, kKeyed };
  // A quick route is answered on the network's thread, however busy the workers are.
  enum class Cost : uint8_t { kQuick, kText, kModel };

  std::string_view method;
  std::string_view path;  // It may hold {id}.
  Access access;
  Cost cost;
  void (*handle)(const api::Call&);
  std::string_view summary;
  std::string_view body;  // The name of its schema. Empty if it takes none.
};

std::vector<Route> routes_of(const api::Settings& settings);

void report_health(const api::Call& call);
void report_release(const api::Call& call);
void report_metrics(const api::Call& call);
void report_load(const api::Call& call);
void list_models(const api::Call& call);
void describe_model(const api::Call& call);
void describe_engine(const api::Call& call);
void describe_worker(const api::Call& call);
void list_event_sources(const api::Call& call);

void reset_prefix_cache(const api::Call& call);
void pause_engine(const api::Call& call);
void resume_engine(const api::Call& call);
void report_paused(const api::Call& call);
void put_to_sleep(const api::Call& call);
void wake_engine(const api::Call& call);
void report_sleeping(const api::Call& call);
void report_world_size(const api::Call& call);
void update_weights(const api::Call& call);
void call_workers(const api::Call& call);

void describe_api(const api::Call& call);
void send_page_file(const api::Call& call);

}  // namespace isoline::server
