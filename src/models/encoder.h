#pragma once

#include "base/files.h"
#include "base/token.h"
#include "graph/graph.h"
#include "media/processor.h"

namespace isoline::models {

// What a family supplies in order to see: a processor, an encoder graph, and the expansion of its
// placeholders. The engine knows vision only as this.
class Encoder {
 public:
  // Fills in the features of the patch at a row and a column of patches.
  using PatchReader = std::function<void(const media::EncoderInput& input, size_t row,
                                         size_t column, std::span<float> features)>;
  // The text on each side of a placeholder.
  struct Surround {
    std::string before;
    std::string after;
  };
  using Spellings = std::span<const std::string>;  // Of the `delimiters`.

  virtual ~Encoder() = default;

  virtual std::shared_ptr<const media::Processor> make_processor(const Files& files) const = 0;
  // Reads the `host_weights`. The encoder must outlive the result.
  virtual PatchReader load_patch_reader() const = 0;

  // An item's placeholder, with any of the first text that the template wrote around it, becomes
  // one placeholder for each of its encoder inputs, inside the second.
  virtual Surround in_template(media::MultiModalItem::Kind /*kind*/, Spellings /*names*/) const {
    return {};
  }
  virtual Surround in_prompt(const media::MultiModalItem& item, size_t input,
                             Spellings names) const = 0;

  // The rotary coordinates of one token of an encoder input, and the position of the text after it.
  // Both count from the position of its first token.
  virtual std::array<size_t, 3> coordinates_of(media::Size /*grid*/, size_t token) const {
    return {token, token, token};
  }
  virtual size_t positions_taken(media::Size grid) const { return grid.area(); }

  // It takes patches, and gives the features of the language model's tokens; see
  // backends::PatchStep.
  graph::Graph graph;
  std::vector<graph::Weight> host_weights;  // Those that are not in the graph.
  std::vector<TokenId>
      placeholders;  // By media::MultiModalItem::Kind, for the kinds that it takes.
  std::optional<TokenId> image_in_template;  // If a template writes another than its placeholder.
  std::optional<TokenId> filler;  // The token that the graph is given in place of a placeholder.
  std::vector<TokenId> delimiters;
};

}  // namespace isoline::models
