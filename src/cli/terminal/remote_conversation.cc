#include <curl/curl.h>

#include "base/json.h"
#include "base/strings.h"
#include "cli/terminal/conversation.h"

namespace isoline::cli {
namespace {

constexpr size_t kMaxUnparsedBytes = size_t{16} << 20U;

std::string as_data_url(std::string_view kind, const std::string& bytes) {
  return fmt::format("data:{}/*;base64,{}", kind, to_base64(bytes));
}

// One HTTP request.
class Call {
 public:
  // Is shown what has come of a 200's body so far, and may take from it. Returns false to hang up.
  using OnBody = std::function<bool(std::string&)>;

  Call(std::string url, const std::optional<std::string>& api_key) : url_(std::move(url)) {
    if (api_key) curl_slist_append(headers_.get(), ("Authorization: Bearer " + *api_key).c_str());
  }

  // Returns what is left of the body. A `body` makes it a POST.
  std::string perform(const std::optional<std::string>& body = std::nullopt,
                      OnBody on_body = nullptr) {
    const auto set = [&](CURLoption option, auto value) {
      curl_easy_setopt(curl_.get(), option, value);
    };
    on_body_ = std::move(on_body);
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_WRITEFUNCTION, receive);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, poll);
    set(CURLOPT_XFERINFODATA, this);
    if (body) set(CURLOPT_POSTFIELDS, body->c_str());
    const CURLcode result = curl_easy_perform(curl_.get());
    if (error_) std::rethrow_exception(error_);
    if (has_hung_up_) return "";
    if (result != CURLE_OK) {
      fail(
          "{}: {}; start a server with 'isoline serve MODEL', give its --url, or name a model to "
          "load here",
          url_, curl_easy_strerror(result));
    }
    if (status() == 401) fail("the server does not take this key; set --api-key or VLLM_API_KEY");
    if (status() != 200) reject("the server answered {}: {}", status(), cause_in(received_));
    return std::move(received_);
  }

 private:
  static std::string cause_in(const std::string& body) {
    const Json json = Json::parse(body, nullptr, /*allow_exceptions=*/false);
    const Json::json_pointer place("/error/message");
    return json.contains(place) && json[place].is_string() ? json[place].get<std::string>()
                                                           : body.substr(0, 200);
  }

  long status() const {
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  // No exception may pass through libcurl.
  bool goes_on() {
    try {
      if (received_.size() > kMaxUnparsedBytes)
        fail("{} sends over {} bytes at once", url_, kMaxUnparsedBytes);
      std::string nothing;
      has_hung_up_ = has_hung_up_ || (on_body_ && !on_body_(status() == 200 ? received_ : nothing));
    } catch (...) {
      error_ = std::current_exception();
    }
    return !has_hung_up_ && !error_;
  }

  static size_t receive(char* bytes, size_t /*unit*/, size_t size, void* call) {
    static_cast<Call*>(call)->received_.append(bytes, size);
    return static_cast<Call*>(call)->goes_on() ? size : 0;
  }

  static int poll(void* call, curl_off_t /*total*/, curl_off_t /*now*/, curl_off_t /*to_send*/,
                  curl_off_t /*sent*/) {
    return static_cast<Call*>(call)->goes_on() ? 0 : 1;
  }

  std::string url_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all};
  OnBody on_body_;
  std::string received_;
  std::exception_ptr error_;
  bool has_hung_up_ = false;
};

class RemoteConversation final : public Conversation {
 public:
  RemoteConversation(std::string_view url, std::optional<std::string> api_key,
                     ConversationOptions options)
      : base_(url.substr(0, url.find_last_not_of('/') + 1)),
        api_key_(std::move(api_key)),
        options_(std::move(options)) {
    if (!base_.ends_with("/v1")) base_ += "/v1";
    const auto models =
        JsonFields::parse(Call(base_ + "/models", api_key_).perform(), "the list of models")
            .list<JsonFields>("data");
    if (!options_.model_name && !models.empty())
      options_.model_name = models[0].require<std::string>("id");
    start_over();
  }

  void start_over() override {
    attached_ = messages_ = Json::array();
    if (options_.system_prompt)
      messages_.push_back({{"role", "system"}, {"content", *options_.system_prompt}});
  }

  void attach(media::MultiModalItem::Kind kind, const std::string& path) override {
    const std::string name = kind == media::MultiModalItem::Kind::kImage ? "image" : "video";
    attached_.push_back(
        {{"type", name + "_url"},
         {name + "_url", {{"url", as_data_url(name, media::read_media_file(path))}}}});
  }

  void answer(const std::string& message, const OnText& on_text) override {
    Json parts = std::exchange(attached_, Json::array());
    if (!parts.empty()) parts.push_back({{"type", "text"}, {"text", message}});
    Json messages = messages_;
    messages.push_back({{"role", "user"}, {"content", parts.empty() ? Json(message) : parts}});
    Json body = {{"model", options_.model_name.value_or("")},
                 {"stream", true},
                 {"max_tokens", options_.max_tokens ? Json(*options_.max_tokens) : Json()}};
    body[options_.is_chat ? "messages" : "prompt"] = options_.is_chat ? messages : Json(message);
    if (options_.temperature) body["temperature"] = *options_.temperature;

    reply_.clear();
    is_reasoning_ = false;
    Call(base_ + (options_.is_chat ? "/chat/completions" : "/completions"), api_key_)
        .perform(to_text(body), [&](std::string& received) {
          std::string text;
          for (size_t end = 0; (end = received.find('\n')) != received.npos;
               received.erase(0, end + 1))
            text += read_line(trim(std::string_view(received).substr(0, end)));
          return on_text(text);
        });
    messages.push_back({{"role", "assistant"}, {"content", reply_}});
    if (options_.is_chat) messages_ = std::move(messages);
  }

 private:
  // Returns what to show of a line of the stream. Reasoning gets the marks that a server has
  // parsed.
  std::string read_line(std::string_view line) {
    if (!line.starts_with("data:") || line.ends_with("[DONE]")) return "";
    const JsonFields chunk =
        JsonFields::parse(line.substr(line.find(':') + 1), "the server's reply");
    if (const auto error = chunk.get<JsonFields>("error"))
      reject("{}", error->get<std::string>("message", "the reply failed"));
    std::string shown;
    for (const JsonFields& choice : chunk.list<JsonFields>("choices")) {
      const JsonFields delta = choice.get("delta", choice);
      const auto reasoning = delta.get<std::string>("reasoning", "");
      const auto text = delta.get<std::string>(options_.is_chat ? "content" : "text", "");
      if (!reasoning.empty())
        shown += (std::exchange(is_reasoning_, true) ? "" : "<think>") + reasoning;
      if (!text.empty()) shown += (std::exchange(is_reasoning_, false) ? "</think>" : "") + text;
      reply_ += text;
    }
    return shown;
  }

  std::string base_;
  std::optional<std::string> api_key_;
  ConversationOptions options_;
  Json messages_;
  Json attached_;
  std::string reply_;
  bool is_reasoning_ = false;
};

}  // namespace

std::unique_ptr<Conversation> converse_remotely(const std::string& url,
                                                const std::optional<std::string>& api_key,
                                                ConversationOptions options) {
  return std::make_unique<RemoteConversation>(url, api_key, std::move(options));
}

}  // namespace isoline::cli
