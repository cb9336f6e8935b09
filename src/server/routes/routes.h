#pragma once

#include <span>
#include <string_view>

#include "server/call.h"

namespace isoline::server {

struct Route {
  enum class Access : uint8_t { kOpen, kKeyed };
  // A quick route is answered on the network's thread, however busy the workers are.
  enum class Cost : uint8_t { kQuick, kText, kModel };

  std::string_view method;
  std::string_view path;  // It may hold {id}.
  Access access;
  Cost cost;
  void (*handle)(const Call&);
  std::string_view summary;
  std::string_view body;  // The name of its schema. Empty if it takes none.
};

std::vector<Route> routes_of(const Settings& settings);

void complete(const Call& call);
void chat(const Call& call);
void embed(const Call& call);

void create_response(const Call& call);
void get_response(const Call& call);
void cancel_response(const Call& call);
void delete_response(const Call& call);

void create_message(const Call& call);
void count_message_tokens(const Call& call);

void load_adapter(const Call& call);
void unload_adapter(const Call& call);

void tokenize(const Call& call);
void detokenize(const Call& call);

void report_health(const Call& call);
void report_release(const Call& call);
void report_metrics(const Call& call);
void report_load(const Call& call);
void list_models(const Call& call);
void describe_engine(const Call& call);
void reset_prefix_cache(const Call& call);

void describe_api(const Call& call);
void send_page_file(const Call& call);

}  // namespace isoline::server
