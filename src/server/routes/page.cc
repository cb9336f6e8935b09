#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/version.h"
#include "server/errors.h"
#include "server/routes/routes.h"

namespace isoline::server {
namespace {

constexpr std::pair<std::string_view, std::string_view> kFiles[] = {
#include "page.inc"
};

// Only the page's own files run. It may call another server, to set two models side by side.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src *; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

std::string type_of(std::string_view name) {
  if (name.ends_with(".svg")) return "image/svg+xml";
  const std::string_view suffix = name.substr(name.rfind('.') + 1);
  return fmt::format("text/{}; charset=utf-8", suffix == "js" ? "javascript" : suffix);
}

}  // namespace

void send_page_file(const Call& call) {
  const std::string name = call.resource.empty() ? "index.html" : call.resource;
  const auto* file = std::ranges::find(kFiles, name, [](const auto& each) { return each.first; });
  if (file == std::end(kFiles)) throw StatusError(404, "there is no such file");
  call.responder->add_header("Content-Security-Policy", kPolicy);
  call.responder->add_header("X-Content-Type-Options", "nosniff");
  call.responder->add_header("Cache-Control", "no-cache");
  call.responder->send_as(type_of(name), 200, std::string(file->second));
}

void describe_engine(const Call& call) {
  const engine::Runtime& runtime = call.service.engine.runtime();
  const engine::SamplingParams& params = runtime.language().default_params();
  const engine::Runtime::Verdict& verdict = runtime.verdict();
  const Json self_check = {{"passed", verdict.summary ? Json(true) : Json()},
                           {"summary", verdict.summary.value_or("off")},
                           {"predicts_text", !verdict.near_chance}};
  call.responder->send(200, to_text({{"version", version()},
                                     {"device", runtime.device()},
                                     {"self_check", self_check},
                                     {"generates", !runtime.source().pooling},
                                     {"takes_images", runtime.source().model.tower.has_value()},
                                     {"max_logprobs", runtime.options().max_logprobs},
                                     {"sampling",
                                      {{"temperature", params.temperature},
                                       {"top_p", params.top_p},
                                       {"top_k", params.top_k}}}}));
}

}  // namespace isoline::server
