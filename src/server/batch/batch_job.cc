#include "server/batch/batch_job.h"

#include <fmt/format.h>

#include <cstring>
#include <deque>

#include "api/errors.h"
#include "base/json.h"
#include "server/routes.h"

namespace isoline::server {
namespace {

// Later lines go on while an early one is slow, up to so many times the number in flight.
constexpr size_t kReorderWindow = 4;

// Brings the work of every reply to the job's own thread.
class Mailbox {
 public:
  void put(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (!is_closed_) tasks_.push_back(std::move(task));
    wake_.notify_one();
  }

  void run_some() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return !tasks_.empty(); });
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) task();
  }

  void close() {
    std::vector<std::function<void()>> dropped;
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    dropped.swap(tasks_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::function<void()>> tasks_;
  bool is_closed_ = false;
};

class LineResponder final : public api::Responder {
 public:
  using OnAnswer = std::function<void(int status, std::string body)>;

  LineResponder(std::shared_ptr<Mailbox> mailbox, OnAnswer on_answer)
      : mailbox_(std::move(mailbox)), on_answer_(std::move(on_answer)) {}

  void send_as(std::string /*content_type*/, int status, std::string body) override {
    post(std::bind_front(on_answer_, status, std::move(body)));
  }
  void post(std::function<void()> task) override { mailbox_->put(std::move(task)); }

  // No line is streamed, and its client never leaves.
  void add_header(std::string /*name*/, std::string /*value*/) override {}
  void open_events(std::function<void()> /*on_silence*/) override {}
  void send_named_event(std::string /*name*/, std::string /*data*/) override {}
  void end_events() override {}
  void on_interruption(std::function<void(bool)> /*callback*/) override {}

 private:
  std::shared_ptr<Mailbox> mailbox_;
  OnAnswer on_answer_;
};

// What the results depend on, beside the lines.
Digest job_identity(const engine::EngineGroup& engine, const api::Settings& settings) {
  const loading::Options& options = engine.model().options();
  Hasher hasher;
  hasher.add(engine.status().fingerprint.value())
      .add(engine.model().input_processor().has_tokenizer()
               ? engine.model().input_processor().tokenizer_info()
               : "");
  hasher.add(options.generation_config)
      .add(options.override_generation_config)
      .add(options.pooler_config);
  hasher.add(settings.default_chat_template_kwargs).add(settings.tool_call_parser.value_or(""));
  hasher.add(settings.reasoning_parser != nullptr ? settings.reasoning_parser->names : "");
  hasher.add(fmt::format("{} {} {}", options.seed.value_or(0), options.max_model_len.value_or(0),
                         fmt::join(settings.model_names, " ")));
  hasher.add(settings.response_role);
  for (const auto& [effort, meaning] : settings.reasoning_effort_map)
    hasher.add(effort).add(meaning);
  for (const bool is_on : {settings.merge_system_messages, settings.enable_auto_tool_choice,
                           settings.exclude_tools_when_tool_choice_none, settings.strict_tools,
                           settings.disable_any_whitespace, settings.return_tokens_as_token_ids,
                           options.special_tokens_in_messages, options.logprobs_mode.processed,
                           options.logprobs_mode.as_logits}) {
    hasher.add(std::string_view(is_on ? "on" : "off"));
  }
  for (const engine::AdapterPtr& adapter : engine.adapters().list())
    hasher.add(adapter->source.name).add(adapter->digest);
  return hasher.finish();
}

class BatchJob {
 public:
  BatchJob(engine::EngineGroup& engine, const api::Settings& settings, const HttpService& service,
           size_t most_in_flight)
      : engine_(engine),
        service_(service),
        routes_(routes_of(settings)),
        identity_(job_identity(engine, settings)),
        most_in_flight_(most_in_flight) {}
  BatchJob(const BatchJob&) = delete;
  BatchJob& operator=(const BatchJob&) = delete;
  ~BatchJob() { mailbox_->close(); }

  BatchProgress run(BatchInput& input, BatchOutput& output,
                    const std::function<void(const BatchProgress&)>& report) {
    std::optional<BatchInput::Line> line = input.next();
    for (; line && output.has_next(id_of(*line)); line = input.next())
      progress_.done = ++progress_.earlier;
    output.check_ended();
    while (line || !entries_.empty()) {
      for (; !refused_for_now_.empty() && in_flight_ < room_; refused_for_now_.pop_front())
        send(*refused_for_now_.front());
      for (; line && in_flight_ < room_ && entries_.size() < kReorderWindow * most_in_flight_;
           line = input.next())
        start(*line);
      if (!entries_.front().result) mailbox_->run_some();
      for (; !entries_.empty() && entries_.front().result; entries_.pop_front()) {
        output.append(*entries_.front().result);
        ++progress_.done;
        report(progress_);
      }
    }
    return progress_;
  }

 private:
  struct Entry {
    std::string id;
    Json custom_id;
    HttpRequest request;
    bool is_alone = false;  // Nothing else has been in flight beside it.
    std::optional<std::string> result;
  };

  std::string id_of(const BatchInput::Line& line) const {
    return "batch_req_" +
           short_hex(
               Hasher().add(identity_).add(std::to_string(line.number)).add(line.text).finish());
  }

  // It does not depend on the model, so that two models can be compared on the same draws.
  int64_t seed_of(const Json& custom_id) const {
    const Digest digest = Hasher()
                              .add(fmt::format("{} {}", engine_.model().options().seed.value_or(0),
                                               progress_.done + entries_.size()))
                              .add(to_text(custom_id))
                              .finish();
    int64_t seed = 0;
    std::memcpy(&seed, digest.data(), 6);
    return seed;
  }

  void start(const BatchInput::Line& line) {
    Entry& entry = entries_.emplace_back(Entry{id_of(line)});
    try {
      read(line, entry);
      send(entry);
    } catch (const InputError& error) {
      const int status = line.is_too_long ? 413 : 400;
      finish(entry, status, api::error_body(status, error.what(), error.field()));
    }
  }

  void read(const BatchInput::Line& line, Entry& entry) const {
    const std::string source = fmt::format("line {}", line.number);
    if (line.is_too_long) reject("{} is over the limit of {} bytes", source, kMaxBodyBytes);
    const JsonFields fields(parse_json(line.text, source, {.max_values = api::kMaxRequestValues}),
                            source);
    if (!fields.has("custom_id")) fields.reject("custom_id", "is missing");
    entry.custom_id = *fields.find("custom_id");
    if (ascii_lower(fields.get<std::string>("method", "POST")) != "post")
      fields.reject("method", "must be POST");
    const auto url = fields.require<std::string>("url");
    if (std::ranges::none_of(
            routes_, [&](const Route& route) { return route.path == url && !route.body.empty(); }))
      fields.reject("url", "must be the path of a route, such as /v1/chat/completions");
    const auto given = fields.require<JsonFields>("body");
    if (given.get("stream", false)) given.reject("stream", "must be false in a batch");
    Json body = given.json();
    Json& sampling = body.contains("sampling_params") ? body["sampling_params"] : body;
    if (sampling.is_object() && (sampling["seed"].is_null() || sampling["seed"] == -1))
      sampling["seed"] = seed_of(entry.custom_id);
    entry.request = {"POST", url, to_text(body), {{"content-type", "application/json"}}, entry.id};
  }

  void send(Entry& entry) {
    entry.is_alone = in_flight_++ == 0 && room_ == 1;
    service_.handle(entry.request,
                    std::make_shared<LineResponder>(
                        mailbox_, [this, &entry](int status, const std::string& body) {
                          take(entry, status, body);
                        }));
  }

  // A line that finds no room is sent again, with fewer beside it.
  void take(Entry& entry, int status, const std::string& body) {
    --in_flight_;
    if (status >= 500) {
      if (const auto failure = engine_.failure())
        fail("{}; run the same command again to go on", *failure);
    }
    if (status == 503 && !entry.is_alone) {
      room_ = std::max<size_t>(in_flight_, 1);
      return refused_for_now_.push_back(&entry);
    }
    if (refused_for_now_.empty()) room_ = std::min(room_ + 1, most_in_flight_);
    finish(entry, status, body);
  }

  void finish(Entry& entry, int status, const std::string& body) {
    const bool is_refused = status != 200;
    progress_.refused += is_refused ? 1 : 0;
    entry.request = {};
    entry.result = fmt::format(
        R"({{"id":"{0}","custom_id":{1},"response":{{"status_code":{2},"request_id":"{0}","body":{3}}},"error":{4}}})",
        entry.id, to_text(entry.custom_id), status, is_refused ? "null" : body,
        is_refused ? body : "null");
  }

  engine::EngineGroup& engine_;
  const HttpService& service_;
  std::vector<Route> routes_;
  Digest identity_;
  size_t most_in_flight_;
  size_t room_ = most_in_flight_;
  size_t in_flight_ = 0;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::deque<Entry> entries_;  // In the input's order, from the first that is not written.
  std::deque<Entry*> refused_for_now_;
  BatchProgress progress_;
};

}  // namespace

BatchProgress run_batch(engine::EngineGroup& engine, const api::Settings& settings,
                        const HttpService& service, BatchInput& input, BatchOutput& output,
                        size_t most_in_flight,
                        const std::function<void(const BatchProgress&)>& report) {
  return BatchJob(engine, settings, service, most_in_flight).run(input, output, report);
}

}  // namespace isoline::server
