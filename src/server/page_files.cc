#include <algorithm>
#include <utility>

#include "api/errors.h"
#include "server/routes.h"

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

void send_page_file(const api::Call& call) {
  const std::string name = call.resource.empty() ? "index.html" : call.resource;
  const auto* file = std::ranges::find(kFiles, name, [](const auto& each) { return each.first; });
  if (file == std::end(kFiles)) throw api::StatusError(404, "there is no such file");
  call.responder->add_header("Content-Security-Policy", kPolicy);
  call.responder->add_header("X-Content-Type-Options", "nosniff");
  call.responder->add_header("Cache-Control", "no-cache");
  call.responder->send_as(type_of(name), 200, std::string(file->second));
}

}  // namespace isoline::server
