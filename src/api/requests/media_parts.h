#pragma once

#include <chrono>

#include "engine/multimodal/item_reader.h"

namespace isoline::api {

inline constexpr std::chrono::seconds kMaxMediaTime{120};  // No part is begun after this.

// Whether there is an image or a video anywhere in a request, of any of the APIs, or may be one in
// the response that it continues.
bool mentions_media(const Json& body);

// Fetches and decodes the parts of a chat request that are images or videos.
class MediaParts {
 public:
  MediaParts(const JsonFields& body, const loading::ServedModel& model);

  // None for another type of part. Else what stands for it in the chat template.
  std::optional<Json> read(const JsonFields& part, const std::string& type);
  const std::vector<media::MultiModalItem>& items() const { return reader_.items(); }

 private:
  const loading::MediaOptions& options_;
  engine::ItemReader reader_;
  std::chrono::steady_clock::time_point deadline_;
};

}  // namespace isoline::api
