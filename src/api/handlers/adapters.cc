#include <algorithm>

#include "api/errors.h"
#include "api/handlers/handlers.h"

namespace isoline::api {
namespace {

std::string read_text(const JsonFields& body, const char* key, size_t most) {
  auto text = body.require<std::string>(key);
  if (text.empty() || text.size() > most || text.find('\0') != text.npos) {
    body.reject(key, fmt::format("must be 1 to {} bytes long, without a NUL", most));
  }
  return text;
}

}  // namespace

void load_adapter(const Call& call) {
  constexpr size_t kMaxPathBytes = 4096;
  loading::AdapterSource source;
  source.name = read_text(call.body, "lora_name", loading::kMaxAdapterNameBytes);
  source.path = read_text(call.body, "lora_path", kMaxPathBytes);
  if (std::ranges::count(call.service.settings.model_names, source.name) > 0) {
    call.body.reject("lora_name", "is a name of the base model");
  }
  call.service.engine.add_adapter(source, call.body.get("load_inplace", false));
  call.responder->send_as(
      "text/plain; charset=utf-8", 200,
      fmt::format("Success: LoRA adapter '{}' added successfully.", source.name));
}

void unload_adapter(const Call& call) {
  const std::string name = read_text(call.body, "lora_name", loading::kMaxAdapterNameBytes);
  if (!call.service.engine.remove_adapter(name)) {
    throw StatusError(404, fmt::format("there is no adapter called '{}'", name), "lora_name");
  }
  call.responder->send_as("text/plain; charset=utf-8", 200,
                          fmt::format("Success: LoRA adapter '{}' removed successfully.", name));
}

}  // namespace isoline::api
