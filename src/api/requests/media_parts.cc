#include "api/requests/media_parts.h"

#include <algorithm>

#include "base/json.h"

namespace isoline::api {
namespace {

using ItemKind = media::MultiModalItem::Kind;
using Clock = std::chrono::steady_clock;

std::optional<ItemKind> kind_of(std::string_view type) {
  if (type == "image_url" || type == "input_image" || type == "image") return ItemKind::kImage;
  if (type == "video_url" || type == "input_video" || type == "video") return ItemKind::kVideo;
  return std::nullopt;
}

// The other levels of detail ask for as much as the model takes.
size_t max_pixels_for(const JsonFields& image) {
  constexpr size_t kLowDetailPixels = size_t{512} * 512;
  const auto detail = image.get<std::string>("detail", "auto");
  if (detail != "auto" && detail != "low" && detail != "high" && detail != "original")
    image.reject("detail", "must be auto, low, high or original");
  return detail == "low" ? kLowDetailPixels : SIZE_MAX;
}

}  // namespace

bool mentions_media(const Json& body) {
  if (!body.is_structured()) return false;
  const auto previous = body.find("previous_response_id");
  if (previous != body.end() && !previous->is_null()) return true;
  const auto type = body.find("type");
  if (type != body.end() && *type == "computer_call_output") return true;
  if (type != body.end() && type->is_string() && kind_of(type->get_ref<const std::string&>())) {
    return true;
  }
  return std::any_of(body.begin(), body.end(), mentions_media);
}

MediaParts::MediaParts(const JsonFields& body, const loading::ServedModel& model)
    : options_(model.options().media), reader_(model), deadline_(Clock::now() + kMaxMediaTime) {
  reader_.adjust(body.get<JsonFields>("mm_processor_kwargs"),
                 body.get<JsonFields>("media_io_kwargs"));
}

std::optional<Json> MediaParts::read(const JsonFields& part, const std::string& type) {
  const std::optional<ItemKind> kind = kind_of(type);
  if (!kind) return std::nullopt;
  const bool is_image = kind == ItemKind::kImage;
  const std::string name = is_image ? "image" : "video";
  // OpenAI's APIs differ on whether the URL has an object around it; transformers has other keys.
  std::string key = name + "_url";
  for (const std::string& other : {name, std::string("url")}) {
    if (!part.has(key) && part.has(other)) key = other;
  }
  const Json* source = part.find(key);
  const bool is_wrapped = source != nullptr && source->is_object();
  const JsonFields holder = is_wrapped ? part.require<JsonFields>(key) : part;
  const auto url = holder.require<std::string>(is_wrapped ? "url" : key);
  const size_t max_pixels = max_pixels_for(holder.has("detail") ? holder : part);
  const auto fetch = [&] {
    if (Clock::now() > deadline_) {
      reject("the parts before it took the {} s that a request has", kMaxMediaTime.count());
    }
    return media::fetch(url, options_.fetch,
                        is_image ? options_.image_timeout : options_.video_timeout);
  };
  try {
    reader_.read(*kind, fetch, max_pixels);
  } catch (const InputError& error) {
    part.reject(key, fmt::format("is refused: {}", error.what()));
  }
  return Json{{"type", name}};
}

}  // namespace isoline::api
