#include "server/api.h"

#include <algorithm>
#include <ctime>
#include <map>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/version.h"
#include "server/errors.h"
#include "server/reply.h"
#include "text/detokenizer.h"

namespace isoline::server {
namespace {

using ResponderPtr = std::shared_ptr<Responder>;

class Api {
 public:
  Api(engine::Engine& engine, std::vector<std::string> model_names)
      : engine_(&engine), model_names_(std::move(model_names)) {}

  void operator()(const HttpRequest& request, const ResponderPtr& responder) const {
    try {
      route(request, responder);
    } catch (const StatusError& error) {
      responder->send(error.status(), error_body(error.status(), error.what(), error.field()));
    } catch (const InputError& error) {
      responder->send(400, error_body(400, error.what(), error.field()));
    } catch (const std::exception& error) {
      log::error("{} failed: {}", request.path, error.what());
      responder->send(500, error_body(500, error.what()));
    }
  }

 private:
  struct Route {
    std::string_view method;
    void (Api::*handle)(const HttpRequest&, const ResponderPtr&) const;
  };

  void route(const HttpRequest& request, const ResponderPtr& responder) const {
    static const std::map<std::string, Route> kRoutes{
        {"/health", {"GET", &Api::health}},
        {"/version", {"GET", &Api::release}},
        {"/v1/models", {"GET", &Api::models}},
        {"/v1/completions", {"POST", &Api::complete}},
        {"/v1/chat/completions", {"POST", &Api::chat}},
        {"/tokenize", {"POST", &Api::tokenize}},
        {"/detokenize", {"POST", &Api::detokenize}},
    };
    const auto found = kRoutes.find(request.path);
    if (found == kRoutes.end()) throw StatusError(404, "there is no such route");
    const Route& route = found->second;
    if ((request.method == "HEAD" ? "GET" : request.method) != route.method) {
      throw StatusError(405, fmt::format("{} takes {} requests", request.path, route.method));
    }
    (this->*route.handle)(request, responder);
  }

  JsonFields read_body(const HttpRequest& request) const {
    // This also keeps a web page from posting a form here on its visitor's behalf.
    const std::string type =
        ascii_lower(request.content_type.substr(0, request.content_type.find(';')));
    if (trim(type) != "application/json") reject("the Content-Type must be application/json");
    JsonFields body(parse_json(request.body, "the request body", {.max_values = kMaxRequestValues}),
                    "");
    const auto model = body.get<std::string>("model", "");
    if (!model.empty() && std::ranges::count(model_names_, model) == 0) {
      throw StatusError(404, fmt::format("The model `{}` does not exist.", model), "model");
    }
    return body;
  }

  const engine::Language& language() const { return engine_->runtime().language(); }
  size_t max_model_len() const { return engine_->runtime().plan().max_model_len; }

  // NOLINTBEGIN(readability-convert-member-functions-to-static): routes share one signature.
  void health(const HttpRequest& /*request*/, const ResponderPtr& responder) const {
    responder->send(200, "");
  }

  void release(const HttpRequest& /*request*/, const ResponderPtr& responder) const {
    responder->send(200, to_text({{"version", version()}}));
  }
  // NOLINTEND(readability-convert-member-functions-to-static)

  void models(const HttpRequest& /*request*/, const ResponderPtr& responder) const {
    Json cards = Json::array();
    for (const std::string& name : model_names_) {
      cards.push_back({{"id", name},
                       {"object", "model"},
                       {"created", started_},
                       {"owned_by", "isoline"},
                       {"root", engine_->runtime().options().model},
                       {"parent", nullptr},
                       {"max_model_len", max_model_len()},
                       {"permission", Json::array()}});
    }
    responder->send(200, to_text({{"object", "list"}, {"data", std::move(cards)}}));
  }

  void complete(const HttpRequest& request, const ResponderPtr& responder) const {
    start_reply(Endpoint::kCompletions, read_completion(read_body(request), language()),
                model_names_.front(), *engine_, responder);
  }

  void chat(const HttpRequest& request, const ResponderPtr& responder) const {
    start_reply(Endpoint::kChat, read_chat_completion(read_body(request), language()),
                model_names_.front(), *engine_, responder);
  }

  void tokenize(const HttpRequest& request, const ResponderPtr& responder) const {
    const JsonFields body = read_body(request);
    const text::Tokenizer& tokenizer = language().tokenizer();
    const std::vector<TokenId> tokens =
        body.has("messages") ? read_conversation(body, language())
                             : tokenizer.encode(body.require<std::string>("prompt"),
                                                body.get("add_special_tokens", true));
    if (tokens.size() > kMaxRequestValues) {
      reject("the text has {} tokens; the limit is {}", tokens.size(), kMaxRequestValues);
    }
    Json names;
    if (body.get("return_token_strs", false)) {
      names = Json::array();
      for (const TokenId token : tokens) names.push_back(tokenizer.name_of(token));
    }
    responder->send(200, to_text({{"count", tokens.size()},
                                  {"max_model_len", max_model_len()},
                                  {"tokens", tokens},
                                  {"token_strs", std::move(names)}}));
  }

  void detokenize(const HttpRequest& request, const ResponderPtr& responder) const {
    const JsonFields body = read_body(request);
    if (!body.has("tokens")) body.reject("tokens", "is missing");
    const auto tokens = body.list<TokenId>("tokens");
    const text::Tokenizer& tokenizer = language().tokenizer();
    engine::check_token_ids(
        tokens, std::max(tokenizer.size(), engine_->runtime().vocabulary_size()), "tokens");
    responder->send(200, to_text({{"prompt", text::decode(tokenizer, tokens, false)}}));
  }

  engine::Engine* engine_;
  std::vector<std::string> model_names_;
  std::time_t started_ = std::time(nullptr);
};

}  // namespace

HttpService openai_api(engine::Engine& engine, std::vector<std::string> model_names) {
  return {.handle = Api(engine, std::move(model_names)),
          .describe_error = [](int status, const std::string& message) {
            return error_body(status, message);
          }};
}

}  // namespace isoline::server
