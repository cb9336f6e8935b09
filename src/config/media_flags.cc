#include "config/media_flags.h"

#include <filesystem>

#include "base/json.h"
#include "base/strings.h"
#include "config/values.h"

namespace isoline::config {
namespace {

// JSON, or image=2,video=1 as older releases of vLLM took it.
JsonFields parse_limits(Text text) {
  if (trim(text).starts_with('{') || text.find('=') == text.npos) {
    return JsonFields::parse(parse_object(text), "");
  }
  Json limits = Json::object();
  for (const std::string_view entry : split(text, ", ")) {
    const size_t sign = std::min(entry.find('='), entry.size() - 1);
    limits[std::string(entry.substr(0, sign))] =
        parse_integer(std::string(entry.substr(sign + 1)), 0);
  }
  return {std::move(limits), ""};
}

void set_limits(Text text, loading::MediaOptions& options) {
  const JsonFields limits = parse_limits(text);
  limits.allow_only({"image", "video", "audio"});
  for (const auto& [key, limit] :
       {std::pair("image", &options.max_images), {"video", &options.max_videos}}) {
    // An object's other keys size the inputs with which vLLM profiles its memory.
    const bool is_object = limits.has(key) && limits.find(key)->is_object();
    *limit =
        is_object ? limits.require<JsonFields>(key).get("count", *limit) : limits.get(key, *limit);
  }
}

}  // namespace

Flags media_flags(loading::MediaOptions& options) {
  constexpr double kGibibyte = 1 << 30;
  return {
      switch_flag("--language-model-only", "Take only text, and do not load the vision tower",
                  options.language_model_only),
      {"--limit-mm-per-prompt", "JSON",
       fmt::format(
           R"(Most images and videos, such as '{{"image": 2, "video": 0}}' (default: {} each))",
           options.max_images),
       [&](Text text) { set_limits(text, options); }},
      {"--mm-processor-kwargs", "JSON",
       "min_pixels, max_pixels, size, fps, num_frames and the like",
       [&](Text text) { options.processor_kwargs = parse_object(text); }},
      {"--media-io-kwargs", "JSON",
       "For video, num_frames (the most) and fps; for image, rgba_background_color",
       [&](Text text) { options.io_kwargs = parse_object(text); }},
      {"--mm-processor-cache-gb", "GIB", "Memory for images that have been encoded (default: 0.25)",
       [&](Text text) {
         const double size = parse_real(text);
         if (size < 0 || size > 65'536) reject("must be between 0 and 65536, not {}", text);
         options.cache_bytes = static_cast<size_t>(size * kGibibyte);
       }},
      {"--allowed-local-media-path", "FOLDER", "Let file:// URLs name the files under this",
       [&](Text text) {
         std::error_code ignored;
         if (!text.empty() && !std::filesystem::is_directory(text, ignored)) {
           reject("must be a folder, and '{}' is not", text);
         }
         options.fetch.local_folder = text.empty() ? std::nullopt : std::optional(text);
       }},
      restricting({"--allowed-media-domains", "HOST...",
                   "Fetch media only from these hosts (default: any)",
                   [&](Text text) { options.fetch.domains.push_back(ascii_lower(text)); }}),
      switch_flag("--allow-private-media-addresses",
                  "Also fetch media from loopback, private and other addresses that are not public",
                  options.fetch.private_addresses),
  };
}

void read_media_environment(loading::MediaOptions& options) {
  for (const auto& [name, timeout] : {std::pair("VLLM_IMAGE_FETCH_TIMEOUT", &options.image_timeout),
                                      {"VLLM_VIDEO_FETCH_TIMEOUT", &options.video_timeout}}) {
    from_variable(name, [out = timeout](Text text) {
      *out = std::chrono::seconds(parse_integer(text, 1, 3600));
    });
  }
  refuse_if_empty("VLLM_MEDIA_URL_ALLOW_REDIRECTS");
  from_variable("VLLM_MEDIA_URL_ALLOW_REDIRECTS",
                [&](Text text) { options.fetch.redirects = is_on(text); });
}

}  // namespace isoline::config
