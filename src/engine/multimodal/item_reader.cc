#include "engine/multimodal/item_reader.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/cancellation.h"
#include "base/memory.h"
#include "engine/request.h"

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
    throw Overloaded(fmt::format("the queue is full: its images take up to {}", limit));
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { held -= bytes_; }

  media::MultiModalItem item;

 private:
  static inline std::atomic<size_t> held = 0;
  size_t bytes_;
};

}  // namespace

ItemReader::ItemReader(const loading::ServedModel& model)
    : model_(&model), processor_(model.source().processor) {}

void ItemReader::adjust(const std::optional<JsonFields>& kwargs,
                        const std::optional<JsonFields>& io_kwargs) {
  if (processor_ && kwargs) processor_ = processor_->with_kwargs(*kwargs);
  if (processor_ && io_kwargs) processor_ = processor_->with_io_kwargs(*io_kwargs);
}

void ItemReader::read(media::MultiModalItem::Kind kind, const std::function<std::string()>& fetch,
                      size_t max_pixels) {
  throw_if_cancelled();
  model_->input_processor().placeholders();  // Refuses if the model takes only text.
  const loading::MediaOptions& options = model_->options().media;
  const bool is_image = kind == media::MultiModalItem::Kind::kImage;
  if (static_cast<size_t>(kind) >= model_->source().model.encoder->placeholders.size())
    reject("video is not supported for this model's family; send its frames as images");
  const size_t limit = is_image ? options.max_images : options.max_videos;
  if (std::cmp_greater_equal(std::ranges::count(items_, kind, &media::MultiModalItem::kind),
                             limit)) {
    reject("--limit-mm-per-prompt allows at most {} {}(s) in a prompt", limit,
           is_image ? "image" : "video");
  }

  const size_t token_pixels = processor_->token_side() * processor_->token_side();
  const size_t most = model_->plan().encoder.outputs;
  const size_t length = model_->plan().max_model_len;
  std::shared_ptr<Lease> lease;
  size_t tokens = 0;
  const auto admit = [&](size_t encoder_inputs, media::Size grid, size_t frames) {
    tokens = encoder_inputs * grid.area();
    if (tokens_ + tokens > length) {
      reject(
          "This model's maximum context length is {} tokens, and with it the prompt's images "
          "take {}; {}",
          length, tokens_ + tokens, processor_->how_to_shrink(std::min(most, length - tokens_)));
    }
    if (grid.area() > most) {
      reject("it is {} tokens at once, and there is memory for {}; {}", grid.area(), most,
             processor_->how_to_shrink(most));
    }
    lease.reset();
    lease = std::make_shared<Lease>(3 * tokens * token_pixels * frames);
  };
  media::MultiModalItem item = processor_->read(kind, fetch(), max_pixels, admit);
  lease->item = item;
  for (auto& encoder_input : item.encoder_inputs) encoder_input = {lease, encoder_input.get()};
  items_.push_back(std::move(item));
  tokens_ += tokens;
}

}  // namespace isoline::engine
