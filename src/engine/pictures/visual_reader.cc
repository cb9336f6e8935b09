#include "engine/pictures/visual_reader.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/cancellation.h"
#include "base/memory.h"

namespace isoline::engine {
namespace {

// A file of a kilobyte can decode to fifty megabytes, so the limit on bodies does not bound these.
class Lease {
 public:
  explicit Lease(size_t bytes) : bytes_(bytes) {
    if (held.fetch_add(bytes) + bytes <= kMaxHeldPixelBytes) return;
    held -= bytes;
    const std::string limit = format_bytes(kMaxHeldPixelBytes);
    if (bytes > kMaxHeldPixelBytes) reject("its pixels would take more than {}", limit);
    throw Overloaded(fmt::format("the queue is full: its pictures take up to {}", limit));
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { held -= bytes_; }

  media::Visual visual;

 private:
  static inline std::atomic<size_t> held = 0;
  size_t bytes_;
};

}  // namespace

VisualReader::VisualReader(const Runtime& runtime)
    : runtime_(&runtime), processor_(runtime.source().processor) {}

void VisualReader::adjust(const std::optional<JsonFields>& kwargs,
                          const std::optional<JsonFields>& io_kwargs) {
  if (processor_ && kwargs) processor_ = processor_->with_kwargs(*kwargs);
  if (processor_ && io_kwargs) processor_ = processor_->with_io_kwargs(*io_kwargs);
}

void VisualReader::read(media::Visual::Kind kind, const std::function<std::string()>& fetch,
                        size_t max_pixels) {
  throw_if_cancelled();
  runtime_->language().placeholders();  // Refuses if the model takes only text.
  const MediaOptions& options = runtime_->options().media;
  const bool is_image = kind == media::Visual::Kind::kImage;
  const size_t limit = is_image ? options.max_images : options.max_videos;
  if (std::cmp_greater_equal(std::ranges::count(visuals_, kind, &media::Visual::kind), limit)) {
    reject("--limit-mm-per-prompt allows at most {} {}(s) in a prompt", limit,
           is_image ? "image" : "video");
  }

  const media::Patching& patching = processor_->patching;
  const size_t token_pixels = patching.token_side() * patching.token_side();
  const size_t most = runtime_->plan().tower.outputs;
  const size_t length = runtime_->plan().max_model_len;
  std::shared_ptr<Lease> lease;
  size_t tokens = 0;
  const auto admit = [&](size_t pictures, media::Size grid) {
    tokens = pictures * grid.area();
    if (tokens_ + tokens > length) {
      reject(
          "This model's maximum context length is {} tokens, and with it the prompt's pictures "
          "take {}; lower max_pixels in mm_processor_kwargs",
          length, tokens_ + tokens);
    }
    if (grid.area() > most) {
      reject(
          "it is {} tokens at once, and there is memory for {}; set max_pixels in "
          "mm_processor_kwargs to {} or less",
          grid.area(), most, most * token_pixels);
    }
    lease.reset();
    lease = std::make_shared<Lease>(3 * tokens * token_pixels * (is_image ? 1 : patching.frames));
  };
  media::Processor processor = *processor_;
  for (size_t* pixels : {&processor.image.min_pixels, &processor.image.max_pixels})
    *pixels = std::min(*pixels, max_pixels);
  media::Visual visual = media::read_visual(kind, fetch(), processor, admit);
  lease->visual = visual;
  for (auto& picture : visual.pictures) picture = {lease, picture.get()};
  visuals_.push_back(std::move(visual));
  tokens_ += tokens;
}

}  // namespace isoline::engine
